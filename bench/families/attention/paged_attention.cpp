// attention_decode and attention_prefill, with the heads of Qwen3-8B, Qwen3-30B-A3B and Qwen3.5-35B-A3B.
#include <fmt/core.h>

#include <set>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "core/portable.hpp"
#include "ops/attention/paged/fused.hpp"
#include "samebits/attention.hpp"
#include "samebits/fp8.hpp"

namespace samebits::bench {
namespace {

constexpr std::int32_t kPageSize = 64;

struct Batch {
  std::int32_t kv_heads;
  std::int32_t context;
  std::int32_t requests;
  std::int32_t rows_each;
  std::int32_t heads = 32;
  std::int32_t head_size = 128;
};

std::vector<std::int32_t> multiples(std::int32_t count, std::int32_t step) {
  std::vector<std::int32_t> values(count);
  for (std::int32_t i = 0; i < count; ++i) values[i] = i * step;
  return values;
}

// The twin decodes one row from its request's pages, which follow each other in the cache.
bool row_matches_twin(const PagedAttention& op, const Batch& batch, std::int64_t row) {
  const auto length =
      static_cast<std::int32_t>(batch.context - (batch.rows_each - 1 - row % batch.rows_each));
  const std::int32_t pages = ceil_div(length, kPageSize);
  const std::int64_t first_page = row / batch.rows_each * (batch.context / kPageSize);
  const auto on_cpu = [](const TensorView& view) { return Tensor::copy_of(view, Device::cpu()); };
  const auto list = [&](const std::vector<std::int32_t>& values) {
    return on_cpu(TensorView::packed(values.data(), DType::i32, {std::ssize(values)}));
  };
  const Tensor out(op.out.dtype, {batch.heads, batch.head_size});
  run(PagedAttention{.q = on_cpu(op.q.slice(0, row, 1)),
                     .k_cache = on_cpu(op.k_cache.slice(0, first_page, pages)),
                     .v_cache = on_cpu(op.v_cache.slice(0, first_page, pages)),
                     .qo_indptr = list({0, 1}),
                     .kv_indptr = list({0, pages}),
                     .kv_indices = list(multiples(pages, 1)),
                     .kv_last_page_len = list({length - (pages - 1) * kPageSize}),
                     .out = out.view().reshape({1, batch.heads, batch.head_size}),
                     .max_kv_length = length});
  return same_bytes(on_cpu(op.out.slice(0, row, 1).reshape({batch.heads, batch.head_size})), out);
}

// As make_problem, without the variants that split keys: at 32K rows their workspace would be 33 GB.
template <class OpOn>
Problem make_walking_problem(Rotation rotation, Work work, OpOn op_on) {
  const PagedAttention op = op_on(0);
  std::vector<std::string_view> walking = variants(op);
  std::erase_if(walking,
                [&](std::string_view name) { return plan(op, {.variant = name}).workspace_bytes > 0; });
  return {.key = tuning_key(op),
          .variants = walking,
          .default_variant = plan(op).variant,
          .rotation = rotation,
          .work = work,
          .outputs = {{op.out}},
          .launch = [=](int index, std::string_view variant, Stream stream) {
            run(op_on(index % rotation.copies), {.stream = stream, .variant = variant});
          }};
}

// As a decoding layer in FP8 calls it. The last token of each request is written, with the same bits each
// time.
template <class OpOn>
Problem make_fused_problem(Pools& pools, const Batch& batch, Rotation rotation, Work work, OpOn op_on) {
  const Dims heads{batch.requests, batch.kv_heads, batch.head_size};
  const std::int64_t width = std::int64_t{batch.heads} * batch.head_size;
  const TensorView norm = pools.random(DType::bf16, {batch.head_size})[0];
  const FusedAttention first{
      .q = pools.scratch(DType::e4m3, {batch.requests, width})[0],
      .scale = pools.scratch(DType::f32, {batch.requests, fp8_blocks(width)})[0],
      .constant_past = true,
      .new_tokens = NewTokens{pools.random(DType::bf16, heads)[0], pools.random(DType::bf16, heads)[0],
                              pools.random(DType::f32, {batch.context, batch.head_size})[0], norm, norm}};
  return make_problem(pools, rotation, work, {{op_on(0).out}}, [=](int copy) {
    FusedAttention op = first;
    op.attention = op_on(copy);
    return op;
  });
}

enum class Kind : std::uint8_t { plain, long_prompt, fused, fp8_cache };

Problem make(Pools& pools, const Batch& batch, Kind kind = Kind::plain) {
  const bool long_prompt = kind == Kind::long_prompt || (kind == Kind::fp8_cache && batch.rows_each > 1);
  const auto [kv_heads, context, requests, rows_each, heads, head_size] = batch;
  const std::int32_t pages_each = context / kPageSize;
  const bool is_fp8 = kind == Kind::fp8_cache;
  const Dims cache{requests * pages_each, kPageSize, kv_heads, head_size + (is_fp8 ? kFp8HeadTailBytes : 0)};
  const Dims queries{requests * rows_each, heads, head_size};
  const std::int64_t cache_bytes = (is_fp8 ? 2 : 4) * cache.product();
  // A millisecond of long prompts would read too little of the cache.
  const Rotation rotation =
      long_prompt ? Rotation::of_weights(cache_bytes) : Rotation::of_inputs(cache_bytes);
  const auto random_cache = [&] {
    Copies copies = pools.random(is_fp8 ? DType::e4m3 : DType::bf16, cache, rotation.copies);
    if (is_fp8) copies.first.dtype = DType::u8;  // Its scales are random bytes too.
    return copies;
  };
  const Copies k = random_cache();
  const Copies v = random_cache();
  const PagedAttention first{.q = pools.random(DType::bf16, queries)[0],
                             .qo_indptr = pools.indices(multiples(requests + 1, rows_each)),
                             .kv_indptr = pools.indices(multiples(requests + 1, pages_each)),
                             .kv_indices = pools.indices(multiples(requests * pages_each, 1)),
                             .kv_last_page_len = pools.indices(std::vector(requests, kPageSize)),
                             .out = pools.scratch(DType::bf16, queries)[0],
                             .max_kv_length = context};
  const Work work{static_cast<double>(cache_bytes), 4.0 * queries.product() * (context - rows_each / 2.0)};
  const auto op_on = [=](int copy) {
    PagedAttention op = first;
    op.k_cache = k[copy];
    op.v_cache = v[copy];
    return op;
  };
  if (kind == Kind::fused) return make_fused_problem(pools, batch, rotation, work, op_on);
  Problem problem = long_prompt ? make_walking_problem(rotation, work, op_on)
                                : make_problem(pools, rotation, work, {{first.out}}, op_on);
  problem.matches_twin = [=] {
    return std::ranges::all_of(sample_indices(queries[0], 4),
                               [&](std::int64_t row) { return row_matches_twin(op_on(0), batch, row); });
  };
  return problem;
}

std::vector<Case> cases() {
  constexpr std::int32_t kMaxTokens = 1 << 19;  // 2 GiB of cache.
  constexpr std::int32_t kMaxScores = 1 << 24;  // For each head. Past this, every variant fills the GPU.
  const std::set<std::string> benchmarked_decodes{"b1_ctx1024",  "b1_ctx8192",  "b1_ctx65536", "b16_ctx1024",
                                                  "b16_ctx8192", "b64_ctx1024", "b64_ctx8192"};
  std::vector<Case> list;
  const auto add = [&](const char* family, const std::string& size, const Batch& batch) {
    const std::string shape =
        fmt::format("{}_ctx{}{}", size, batch.context, batch.kv_heads == 4 ? "_kv4" : "");
    list.push_back({.family = family,
                    .name = fmt::format("{}/{}", family, shape),
                    .benchmarked = benchmarked_decodes.contains(shape),
                    .make = [=](Pools& pools) { return make(pools, batch); }});
  };
  for (const std::int32_t kv_heads : {8, 4}) {
    for (std::int32_t context = 256; context <= 65536; context *= 2) {
      for (std::int32_t requests = 1; requests <= 512 && requests * context <= kMaxTokens; requests *= 2)
        add("attention_decode", fmt::format("b{}", requests), {kv_heads, context, requests, 1});
      for (const std::int32_t rows : {4, 16, 64, 128, 256, 512, 1024, 4096}) {
        if (rows <= context && rows * context <= kMaxScores)
          add("attention_prefill", fmt::format("q{}", rows), {kv_heads, context, 1, rows});
      }
    }
  }
  // What an engine's steps hold: several prompts, or a late chunk of a long one.
  for (const std::int32_t kv_heads : {8, 4}) {
    const auto add_step = [&](const Batch& batch) {
      list.push_back({.family = "attention_prefill",
                      .name = fmt::format("attention_prefill/b{}_q{}_ctx{}_kv{}", batch.requests,
                                          batch.rows_each, batch.context, kv_heads),
                      .make = [=](Pools& pools) {
                        return make(pools, batch, batch.requests == 1 ? Kind::long_prompt : Kind::plain);
                      }});
    };
    for (const std::int32_t context : {256, 1024, 4096}) {
      for (const std::int32_t requests : {4, 16, 64}) {
        for (const std::int32_t rows : {4, 8, 16, 32, 128, 512}) {
          if (rows <= context && requests * rows <= 8192) add_step({kv_heads, context, requests, rows});
        }
      }
    }
    for (const std::int32_t context : {8192, 16384, 32768}) add_step({kv_heads, context, 1, 4096});
  }
  for (const std::int32_t context : {2048, 8192, 32768}) {
    list.push_back({.family = "attention_prefill",
                    .name = fmt::format("attention_prefill/b1_ctx{}", context),
                    .benchmarked = true,
                    .make = [=](Pools& pools) {
                      return make(pools, {8, context, 1, context}, Kind::long_prompt);
                    }});
  }
  for (const Batch& batch : {Batch{8, 8192, 1, 1}, {8, 8192, 16, 1}, {8, 1024, 64, 1}, {8, 2048, 1, 2048}}) {
    list.push_back({.family = "attention_fp8_cache",
                    .name = fmt::format("attention_fp8_cache/b{}_q{}_ctx{}", batch.requests, batch.rows_each,
                                        batch.context),
                    .benchmarked = true,
                    .make = [=](Pools& pools) { return make(pools, batch, Kind::fp8_cache); },
                    .swept = false});
  }
  const auto add_hybrid = [&](const std::string& name, const Batch& batch) {
    list.push_back({.family = kHybridShapes,
                    .name = fmt::format("{}_ctx{}_d256", name, batch.context),
                    .make = [=](Pools& pools) { return make(pools, batch); }});
  };
  for (const std::int32_t context : {1024, 4096, 8192, 16384}) {
    for (const std::int32_t requests : {1, 16})
      add_hybrid(fmt::format("attention_decode/b{}", requests), {2, context, requests, 1, 16, 256});
    for (const std::int32_t rows : {16, 128, 1024, 4096}) {
      if (rows <= context && rows * context <= kMaxScores)
        add_hybrid(fmt::format("attention_prefill/q{}", rows), {2, context, 1, rows, 16, 256});
    }
  }
  return list;
}

// Around the batches at which splitting stops paying.
std::vector<Case> fused_cases() {
  std::vector<Case> list;
  for (const std::int32_t kv_heads : {8, 4}) {
    for (std::int32_t context = 256; context <= 8192; context *= 2) {
      for (const std::int32_t requests : {1, 2, 4, 8, 16, 24, 32, 48, 64}) {
        list.push_back(
            {.family = std::string(FusedAttention::kName),
             .name = fmt::format("{}/b{}_ctx{}_kv{}", FusedAttention::kName, requests, context, kv_heads),
             .make = [=](Pools& pools) {
               return make(pools, {kv_heads, context, requests, 1}, Kind::fused);
             }});
      }
    }
  }
  return list;
}

const Registration kCases(PagedAttention::kName, cases);
const Registration kFusedCases(FusedAttention::kName, fused_cases);

}  // namespace
}  // namespace samebits::bench
