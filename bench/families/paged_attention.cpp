// attention_decode and attention_prefill, with the heads of Qwen3-8B and Qwen3-30B-A3B.
#include <fmt/core.h>

#include "bench/cases.hpp"
#include "samebits/attention.hpp"

namespace samebits::bench {
namespace {

constexpr std::int64_t kHeads = 32;
constexpr std::int64_t kHeadSize = 128;
constexpr std::int32_t kPageSize = 64;

struct Batch {
  std::int32_t kv_heads;
  std::int32_t context;
  std::int32_t requests;
  std::int32_t rows_each;
};

std::vector<std::int32_t> multiples(std::int32_t count, std::int32_t step) {
  std::vector<std::int32_t> values(count);
  for (std::int32_t i = 0; i < count; ++i) values[i] = i * step;
  return values;
}

Problem make(Pools& pools, const Batch& batch) {
  const auto [kv_heads, context, requests, rows_each] = batch;
  const std::int32_t pages_each = context / kPageSize;
  const Dims cache{requests * pages_each, kPageSize, kv_heads, kHeadSize};
  const Dims queries{requests * rows_each, kHeads, kHeadSize};
  const std::int64_t cache_bytes = 4 * cache.product();
  const Rotation rotation = Rotation::of_inputs(cache_bytes);
  const Copies k = pools.random(DType::bf16, cache, rotation.copies);
  const Copies v = pools.random(DType::bf16, cache, rotation.copies);
  const PagedAttention first{.q = pools.random(DType::bf16, queries)[0],
                             .qo_indptr = pools.indices(multiples(requests + 1, rows_each)),
                             .kv_indptr = pools.indices(multiples(requests + 1, pages_each)),
                             .kv_indices = pools.indices(multiples(requests * pages_each, 1)),
                             .kv_last_page_len = pools.indices(std::vector(requests, kPageSize)),
                             .out = pools.scratch(DType::bf16, queries)[0],
                             .max_kv_length = context};
  const Work work{static_cast<double>(cache_bytes), 4.0 * queries.product() * (context - rows_each / 2.0)};
  return make_problem(pools, rotation, work, {{first.out}}, [=](int copy) {
    PagedAttention op = first;
    op.k_cache = k[copy];
    op.v_cache = v[copy];
    return op;
  });
}

std::vector<Case> cases() {
  constexpr std::int32_t kMaxTokens = 1 << 19;  // 2 GiB of cache.
  constexpr std::int32_t kMaxScores = 1 << 24;  // For each head. Past this, every variant fills the GPU.
  std::vector<Case> list;
  const auto add = [&](const char* family, const std::string& size, const Batch& batch) {
    list.push_back(
        {.family = family,
         .name = fmt::format("{}/{}_ctx{}{}", family, size, batch.context, batch.kv_heads == 4 ? "_kv4" : ""),
         .make = [=](Pools& pools) { return make(pools, batch); }});
  };
  for (const std::int32_t kv_heads : {8, 4}) {
    for (std::int32_t context = 256; context <= 65536; context *= 2) {
      for (std::int32_t requests = 1; requests <= 128 && requests * context <= kMaxTokens; requests *= 2)
        add("attention_decode", fmt::format("b{}", requests), {kv_heads, context, requests, 1});
      for (const std::int32_t rows : {4, 16, 64, 128, 256, 512, 1024, 4096}) {
        if (rows <= context && rows * context <= kMaxScores)
          add("attention_prefill", fmt::format("q{}", rows), {kv_heads, context, 1, rows});
      }
    }
  }
  return list;
}

const Registration kCases(PagedAttention::kName, cases);

}  // namespace
}  // namespace samebits::bench
