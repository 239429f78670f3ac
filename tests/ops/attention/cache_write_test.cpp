#include <cstring>

#include "ops/attention/batch.hpp"

namespace samebits::testing {
namespace {

void check_writes(Device device) {
  const std::vector<int> slots{95, -1, 0, 96, 47, 48, -7};  // The cache has 96.
  for (const Geometry& geometry : {Geometry{DType::bf16, 64, 3}, Geometry{DType::f16, 256, 9}}) {
    const int heads = geometry.kv_heads;
    const Tensor source =
        random_tensor(geometry.dtype, {std::ssize(slots), 2 * heads + 1, geometry.head_size}, 1);
    const Tensor fused = Tensor::copy_of(source, device);
    for (const Layout layout :
         {Layout::separate, Layout::by_page, Layout::by_token, Layout::heads_outermost}) {
      Batch batch(geometry, {}, {.page_size = 48, .layout = layout});
      batch.page_count = 2;
      const Dims shape{2 * 96 * heads + 1, geometry.head_size};
      const Tensor storage = poisoned(geometry.dtype, shape, device);
      run_now(CacheWrite{.k = fused.view().slice(1, 1, heads),
                         .v = fused.view().slice(1, 1 + heads, heads),
                         .slots = int_tensor(slots, device),
                         .k_cache = batch.cache_view(storage, 0),
                         .v_cache = batch.cache_view(storage, 1)});

      const Tensor expected = poisoned(geometry.dtype, shape);
      for (const int row : {0, 2, 4, 5}) {
        for (int head = 0; head < 2 * heads; ++head) {
          const TensorView page = batch.cache_view(expected, head / heads).slice(0, slots[row] / 48, 1);
          const TensorView from = source.view().slice(0, row, 1).slice(1, 1 + head, 1);
          std::memcpy(page.slice(1, slots[row] % 48, 1).slice(2, head % heads, 1).data, from.data,
                      from.span_bytes());
        }
      }
      EXPECT_TRUE(same_bits(storage, expected))
          << to_string(geometry) << ", layout " << static_cast<int>(layout);
    }
  }
}

TEST(CacheWriteTwin, WritesItsSlotsAndNothingElse) { check_writes(Device::cpu()); }

TEST(CacheWriteGpu, WritesItsSlotsAndNothingElse) {
  SKIP_WITHOUT_GPU();
  check_writes(Device::cuda());
}

TEST(CacheWriteChecks, RefusalsNameTheArgument) {
  const Tensor rows(DType::bf16, {2, 1, 64});
  const Tensor k_cache(DType::bf16, {2, 16, 1, 64});
  const Tensor v_cache(DType::bf16, {2, 16, 1, 64});
  const Tensor slots = int_tensor({0, 1});
  TensorView one_page_twice = v_cache;
  one_page_twice.strides[0] = 0;
  EXPECT_TRUE(refuses(
      [&] {
        run(CacheWrite{rows, rows, int_tensor({0}), k_cache, v_cache});
      },
      "k must have shape"));
  EXPECT_TRUE(refuses(
      [&] {
        run(CacheWrite{rows, rows, slots, k_cache, k_cache});
      },
      "k_cache must not overlap v_cache"));
  EXPECT_TRUE(refuses(
      [&] {
        run(CacheWrite{rows, rows, slots, k_cache, one_page_twice});
      },
      "v_cache overlaps"));
}

}  // namespace
}  // namespace samebits::testing
