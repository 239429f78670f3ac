#include "runtime/executor.hpp"

#include <algorithm>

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

void Executor::reserve(Room& room, std::size_t bytes) const {
  if (bytes <= room.bytes) return;
  // Attention asks for a little more at each step, and growing waits for the GPU.
  const std::size_t roomy = bytes + std::min<std::size_t>(bytes / 2, 1 << 25);
  synchronize(device_, stream_);
  room = {};
  room = {Tensor(DType::u8, {static_cast<std::int64_t>(roomy)}, device_), roomy};
}

TensorView Executor::stage(std::int64_t parts, const Shares& columns, const TensorView& matrix) {
  const Dims shape{parts * matrix.shape[0], round_up(columns.widest(), kPadding)};
  reserve(staging_, shape.product() * size_of(matrix.dtype));
  return TensorView::packed(staging_.memory.as<std::byte>(), matrix.dtype, shape, device_);
}

void Executor::gather(const Shares& columns, const TensorView& matrix) {
  const std::int64_t rows = matrix.shape[0];
  if (!columns.is_divided() || rows == 0) return;
  const TensorView all = stage(ranks_.size(), columns, matrix);
  const auto part = [&](int rank) {
    return all.slice(0, rank * rows, rows).slice(1, 0, columns.of(rank).count);
  };
  copy(columns.of(ranks_.rank()).columns_of(matrix), part(ranks_.rank()));
  ranks_.all_gather(all, stream_);
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (rank != ranks_.rank()) copy(part(rank), columns.of(rank).columns_of(matrix));
  }
}

TensorView Executor::exchange(const Shares& columns, const TensorView& matrix) {
  const std::int64_t rows = matrix.shape[0];
  const std::int64_t ranks = ranks_.size();
  const TensorView both = stage(2 * ranks, columns, matrix);
  for (int rank = 0; rank < ranks; ++rank)
    copy(columns.of(rank).columns_of(matrix),
         both.slice(0, rank * rows, rows).slice(1, 0, columns.of(rank).count));
  const TensorView received = both.slice(0, ranks * rows, ranks * rows);
  ranks_.all_to_all(both.slice(0, 0, ranks * rows), received, stream_);
  return received.slice(1, 0, round_up(columns.of(ranks_.rank()).count, kPadding));
}

}  // namespace samebits
