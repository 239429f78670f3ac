#include "layers/segment_attention.hpp"

#include <algorithm>

#include "ops/attention/latent/partials.hpp"

namespace samebits {
namespace {

std::int64_t ranks_of(const Shares& heads) { return std::ssize(heads.edges()) - 1; }

// In f32 values.
std::int64_t sums_of_head(const Shares& heads, const LatentAttention& op) {
  return latent::dealt_segments(op.max_kv_length, ranks_of(heads)) * latent::kPartialSize;
}

// Of its query and its sums.
std::int64_t bytes_of_head(const Shares& heads, const LatentAttention& op) {
  return op.q.shape[2] * std::int64_t{sizeof(std::uint16_t)} +
         sums_of_head(heads, op) * std::int64_t{sizeof(float)};
}

void attend_at_once(Executor& execute, const Shares& heads, const LatentAttention& op) {
  const std::int64_t rows = op.q.shape[0];
  const std::int64_t size = op.q.shape[2];
  const std::int64_t all = heads.total();
  const std::int64_t width = sums_of_head(heads, op);
  const Share own = heads.of(execute.rank());
  const TensorView room = execute.stage(DType::u8, {rows * all * bytes_of_head(heads, op)});
  const TensorView q = TensorView::packed(room.data, op.q.dtype, {rows, all * size}, room.device);
  const TensorView sums =
      TensorView::packed(q.as<std::uint16_t>() + q.elements(), DType::f32, {rows, all * width}, room.device);

  execute.copy(op.q.slice(1, 0, own.count).reshape({rows, own.count * size}),
               q.slice(1, own.first * size, own.count * size));
  execute.gather(heads * size, q);
  execute(LatentPartials{q.reshape({rows, all, size}), op.cache, op.places,
                         sums.reshape({rows, all, width / latent::kPartialSize, latent::kPartialSize}),
                         op.max_kv_length, op.scale, execute.ranks(), execute.rank()});
  const TensorView received = execute.exchange(heads * width, sums);
  if (own.count == 0) return;
  execute(
      LatentMerge{received.slice(1, 0, own.count * width).reshape({execute.ranks(), rows, own.count * width}),
                  op.places, op.out, op.max_kv_length});
}

}  // namespace

void attend_by_segments(Executor& execute, const Shares& heads, const LatentAttention& op) {
  constexpr std::int64_t kMostStagedBytes = 1 << 26;
  const std::int64_t rows = op.q.shape[0];
  const std::int64_t most =
      std::max<std::int64_t>(kMostStagedBytes / (heads.total() * bytes_of_head(heads, op)), 1);
  for (std::int64_t first = 0; first < rows; first += most)
    attend_at_once(execute, heads, latent::rows_of(op, first, std::min(most, rows - first)));
}

std::int64_t bytes_by_segments(const Shares& heads, const LatentAttention& op) {
  return op.q.shape[0] * ranks_of(heads) * heads.widest() * bytes_of_head(heads, op);
}

}  // namespace samebits
