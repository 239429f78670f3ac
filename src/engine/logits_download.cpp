#include "engine/logits_download.hpp"

#include <algorithm>

#include "core/portable.hpp"
#include "core/power_of_two.hpp"
#include "core/stream.hpp"
#include "samebits/error.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kParts = 8;

}  // namespace

ArrivingLogits::ArrivingLogits(Device device) : draws_buffer_(device), has_draws_(device), buffer_(device) {
  while (std::ssize(parts_) < kParts) parts_.emplace_back(device);
}

TensorView ArrivingLogits::draws() const {
  has_draws_.wait();
  return draws_;
}

TensorView ArrivingLogits::rows(std::int64_t first, std::int64_t count) const {
  const TensorView wanted = rows_.slice(0, first, count);
  if (wanted.elements() > 0) parts_[(first + count - 1) / rows_in_part_].wait();
  return wanted;
}

LogitsDownload::LogitsDownload(Device device)
    : device_(device), stream_(make_stream(device)), has_finished_(device) {}

LogitsDownload::~LogitsDownload() {
  try {
    synchronize(device_, stream_.get());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost GPU uses no memory either.
  }
}

void LogitsDownload::start(const TensorView& draws, const TensorView& logits, const Event& are_written,
                           ArrivingLogits& target) {
  const std::int64_t rows = logits.shape[0];
  target.draws_ = target.draws_buffer_.view(draws.dtype, draws.shape);
  // Locking memory is slow, so it grows in few steps.
  target.rows_ = target.buffer_.view(DType::f32, {rows == 0 ? 0 : power_of_two(rows), logits.shape[1]})
                     .slice(0, 0, rows);
  target.rows_in_part_ = ceil_div(rows, kParts);

  are_written.hold_back(stream_.get());
  queue_copy(draws, target.draws_, stream_.get());
  target.has_draws_.record(stream_.get());
  for (std::int64_t first = 0; first < rows && logits.elements() > 0; first += target.rows_in_part_) {
    const std::int64_t count = std::min(target.rows_in_part_, rows - first);
    queue_copy(logits.slice(0, first, count), target.rows_.slice(0, first, count), stream_.get());
    target.parts_[first / target.rows_in_part_].record(stream_.get());
  }
  has_finished_.record(stream_.get());
}

}  // namespace samebits
