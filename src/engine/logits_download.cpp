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

ArrivingLogits::ArrivingLogits(Device device) : buffer_(device) {
  while (std::ssize(parts_) < kParts) parts_.emplace_back(device);
}

TensorView ArrivingLogits::rows(std::int64_t first, std::int64_t count) const {
  const TensorView wanted = rows_.slice(0, first, count);
  if (wanted.elements() > 0) parts_[(first + count - 1) / rows_in_part_].wait();
  return wanted;
}

LogitsDownload::LogitsDownload(Device device, std::int64_t most_rows, std::int64_t vocabulary)
    : device_(device),
      stream_(make_stream(device)),
      staging_(DType::f32, {most_rows, vocabulary}, device),
      staging_is_full_(device),
      staging_is_free_(device),
      turns_{ArrivingLogits(device), ArrivingLogits(device)} {}

LogitsDownload::~LogitsDownload() {
  try {
    synchronize(device_, stream_.get());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost GPU uses no memory either.
  }
}

TensorView LogitsDownload::staged(const TensorView& logits, Stream producer) {
  if (!device_.is_cuda()) return logits;
  staging_.grow_to(std::min(power_of_two(logits.shape[0]), staging_.view().shape[0]));
  const TensorView rows = staging_.view().slice(0, 0, logits.shape[0]);
  staging_is_free_.hold_back(producer);
  queue_copy(logits, rows, producer);
  staging_is_full_.record(producer);
  staging_is_full_.hold_back(stream_.get());
  return rows;
}

const ArrivingLogits& LogitsDownload::start(const TensorView& logits, Stream producer) {
  ArrivingLogits& turn = turns_[calls_++ % turns_.size()];
  const std::int64_t rows = logits.shape[0];
  // Locking memory is slow, so it grows in few steps.
  turn.rows_ =
      turn.buffer_.view(DType::f32, {rows == 0 ? 0 : power_of_two(rows), logits.shape[1]}).slice(0, 0, rows);
  if (logits.elements() == 0) return turn;

  const TensorView source = staged(logits, producer);
  turn.rows_in_part_ = ceil_div(rows, kParts);
  for (std::int64_t first = 0; first < rows; first += turn.rows_in_part_) {
    const std::int64_t count = std::min(turn.rows_in_part_, rows - first);
    queue_copy(source.slice(0, first, count), turn.rows_.slice(0, first, count), stream_.get());
    turn.parts_[first / turn.rows_in_part_].record(stream_.get());
  }
  staging_is_free_.record(stream_.get());
  return turn;
}

}  // namespace samebits
