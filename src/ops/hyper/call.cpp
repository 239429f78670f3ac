#include "ops/hyper/call.hpp"

namespace samebits::hyper {

Mix mix_of(const HyperMix& op, WorkspaceCursor& workspace) {
  const auto width = static_cast<int>(op.streams.shape[2]);
  Mix mix{.update = {joined(op.streams), matrix_or_none(op.y), matrix_or_none(op.injection), width},
          .norm_weight = as_matrix(op.norm_weight),
          .down = as_matrix(op.down),
          .inject = matrix_or_none(op.inject),
          .up = as_matrix(op.up),
          .out = as_matrix(op.out),
          .next_injection = matrix_or_none(op.next_injection),
          .rows = op.streams.shape[0],
          .width = width,
          .rank = static_cast<int>(op.down.shape[0]),
          .epsilon = op.epsilon,
          .constant_weights = op.constant_weights};
  const auto take = [&](DType dtype, int columns) {
    const auto row_bytes = static_cast<std::int64_t>(columns * size_of(dtype));
    return Matrix{workspace.take<std::byte>(mix.rows * row_bytes), mix.rows, columns, row_bytes, dtype};
  };
  mix.normed = take(op.down.dtype, kStreams * width);
  mix.sums = take(DType::f32, kStreams * mix.stream_pitch());
  mix.low = take(op.down.dtype, mix.rank);
  mix.kept_injection = take(DType::f32, kStreams);
  return mix;
}

std::size_t workspace_bytes(const HyperMix& op) {
  WorkspaceCursor counter;
  mix_of(op, counter);
  return counter.bytes();
}

}  // namespace samebits::hyper
