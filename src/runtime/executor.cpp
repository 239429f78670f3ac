#include "runtime/executor.hpp"

#include <algorithm>

#include "ops/rowwise/split/op.hpp"

namespace samebits {

void Executor::execute(const AnyOp& any) {
  for (const auto& hook : hooks_) hook->before_op();
  const Plan planned = any.plan(any.op, {.numerics = numerics_});
  reserve(workspace_, planned.workspace_bytes);
  any.run(any.op, {.stream = stream_,
                   .workspace = {workspace_.memory.as<std::byte>(), workspace_.bytes},
                   .variant = planned.variant,
                   .numerics = numerics_,
                   .follows_small_kernel = true});
  variants_.emplace(any.name, planned.variant);
}

bool Executor::meddles_with_outputs() const {
  return std::ranges::any_of(hooks_, &Hook::meddles_with_outputs);
}

void Executor::reserve(Room& room, std::size_t bytes) const {
  if (bytes <= room.bytes) return;
  // Attention asks for a little more at each step, and growing waits for the GPU.
  const std::size_t roomy = bytes + std::min<std::size_t>(bytes / 2, 1 << 25);
  synchronize(device_, stream_);
  room = {};
  room = {Tensor(DType::u8, {static_cast<std::int64_t>(roomy)}, device_), roomy};
}

TensorView Executor::stage(DType dtype, const Dims& shape) {
  reserve(staging_, shape.product() * size_of(dtype));
  return TensorView::packed(staging_.memory.as<std::byte>(), dtype, shape, device_);
}

void Executor::gather(const Shares& columns, const TensorView& matrix) {
  const std::int64_t rows = matrix.shape[0];
  const std::int64_t ranks = ranks_.size();
  if (!columns.is_divided() || rows == 0) return;
  if (rows == 1 && columns.widest() * ranks == columns.total())  // The parts already lie end to end.
    return ranks_.all_gather(TensorView::packed(matrix.data, matrix.dtype, {columns.total()}, device_),
                             stream_);

  const TensorView parts = stage(matrix.dtype, {ranks, rows, round_up(columns.widest(), kPadding)});
  const Share own = columns.of(ranks_.rank());
  (*this)(SplitColumns{matrix, parts.slice(0, ranks_.rank(), 1), {own.first, own.end()}});
  ranks_.all_gather(parts, stream_);
  (*this)(SplitColumns{matrix, parts, columns.edges(), /*joins=*/true});
}

TensorView Executor::exchange(const Shares& columns, const TensorView& matrix) {
  const std::int64_t ranks = ranks_.size();
  const TensorView both =
      stage(matrix.dtype, {2 * ranks, matrix.shape[0], round_up(columns.widest(), kPadding)});
  const TensorView sent = both.slice(0, 0, ranks);
  const TensorView received = both.slice(0, ranks, ranks);
  (*this)(SplitColumns{matrix, sent, columns.edges()});
  ranks_.all_to_all(sent, received, stream_);
  return received.reshape({ranks * matrix.shape[0], both.shape[2]})
      .slice(1, 0, round_up(columns.of(ranks_.rank()).count, kPadding));
}

}  // namespace samebits
