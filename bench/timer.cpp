#include "bench/timer.hpp"

#include <algorithm>

namespace samebits::bench {

void Outputs::reset(Stream stream) const {
  for (const TensorView& view : written) fill_bytes(view, 0xFF, stream);
  for (const auto& [first_values, view] : updated) copy(first_values, view, stream);
}

Timing timing_of(std::vector<double> replay_us) {
  std::ranges::sort(replay_us);
  const std::size_t count = replay_us.size();
  const double median = replay_us[count / 2];
  return {median, (replay_us[count - 1 - count / 4] - replay_us[count / 4]) / median};
}

}  // namespace samebits::bench
