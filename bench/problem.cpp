#include "bench/problem.hpp"

#include <cmath>

namespace samebits::bench {
namespace {

constexpr double kTerabytesPerSecond = 3.14;
constexpr double kEmptyLaunchUs = 0.7;
constexpr std::int64_t kColdBytes = 200'000'000;
constexpr std::int64_t kInputBytes = 2'000'000'000;  // About a millisecond's worth.
constexpr int kMaxLaunches = 1024;

}  // namespace

double Work::limit_us() const {
  return std::max({bytes / kTerabytesPerSecond / 1e6, flops / peak_tflops / 1e6, kEmptyLaunchUs});
}

Rotation Rotation::of_weights(std::int64_t bytes) {
  return {static_cast<int>(kColdBytes / bytes) + 1, false};
}

Rotation Rotation::of_inputs(std::int64_t bytes) {
  return {static_cast<int>(std::clamp<std::int64_t>(kInputBytes / bytes, 1, kMaxLaunches)), true};
}

int Rotation::launches(double graph_us, double launch_us) const {
  const double wanted = std::clamp<double>(graph_us / launch_us, 1, kMaxLaunches);
  if (flush_l2) return std::min(static_cast<int>(std::lround(wanted)), copies);
  return copies * std::max(1, static_cast<int>(std::lround(wanted / copies)));
}

Workload Problem::workload(std::string_view variant, int launches) const {
  return {variant, [this, variant](int index, Stream stream) { launch(index, variant, stream); }, launches,
          rotation.flush_l2};
}

}  // namespace samebits::bench
