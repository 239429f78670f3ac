#include "bench/pools.hpp"

#include <algorithm>

#include "core/portable.hpp"

namespace samebits::bench {

Copies Pools::lend(Pool& pool, DType dtype, const Dims& shape, int copies,
                   const std::function<Tensor(std::int64_t)>& allocate) const {
  constexpr std::int64_t kAlignment = 512;  // As cudaMalloc's.
  const std::int64_t stride =
      round_up(shape.product() * static_cast<std::int64_t>(size_of(dtype)), kAlignment);
  const std::int64_t bytes = stride * copies;
  auto chunk = std::ranges::find_if(pool, [&](const Chunk& one) { return one.bytes - one.lent >= bytes; });
  if (chunk == pool.end()) {
    const std::int64_t size = round_up(std::max(bytes, kAlignment), chunk_bytes_);
    chunk = pool.insert(chunk, Chunk{allocate(size), size});
  }
  const std::byte* data = chunk->memory.as<std::byte>() + chunk->lent;
  chunk->lent += bytes;
  return {TensorView::packed(data, dtype, shape, device_), stride};
}

Copies Pools::random(DType dtype, const Dims& shape, int copies, Gaussian values) {
  return lend(random_[{dtype, values.mean, values.deviation}], dtype, shape, copies, [&](std::int64_t bytes) {
    const Dims count{bytes / static_cast<std::int64_t>(size_of(dtype))};
    return make_random_(dtype, count, next_seed_++, values.mean, values.deviation);
  });
}

Copies Pools::scratch(DType dtype, const Dims& shape, int copies) {
  return lend(scratch_, dtype, shape, copies,
              [&](std::int64_t bytes) { return Tensor(DType::u8, {bytes}, device_); });
}

std::span<std::byte> Pools::workspace(std::size_t bytes) {
  return {scratch(DType::u8, {static_cast<std::int64_t>(bytes)})[0].as<std::byte>(), bytes};
}

TensorView Pools::indices(const std::vector<std::int32_t>& values) {
  const TensorView view = scratch(DType::i32, {std::ssize(values)})[0];
  copy(TensorView::packed(values.data(), DType::i32, view.shape), view);
  return view;
}

void Pools::release() {
  random_.clear();
  scratch_.clear();
}

void Pools::reclaim() {
  for (auto& [kind, pool] : random_) {
    for (Chunk& chunk : pool) chunk.lent = 0;
  }
  for (Chunk& chunk : scratch_) chunk.lent = 0;
}

}  // namespace samebits::bench
