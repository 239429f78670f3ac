// index_scores, with Qwen3.8-Flash-Next's indexer and shuffled pages. Prefill and IndexSelect are only swept.
#include <fmt/core.h>

#include <numeric>
#include <random>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "core/portable.hpp"
#include "samebits/indexer.hpp"

namespace samebits::bench {
namespace {

constexpr std::int32_t kPageSize = 1568;
constexpr std::int64_t kChosenBlocks = 512;

struct Batch {
  std::int32_t context;
  std::int32_t requests;
  std::int32_t rows_each;

  [[nodiscard]] std::int64_t rows() const { return std::int64_t{requests} * rows_each; }
  [[nodiscard]] std::int64_t blocks() const { return context / kIndexBlockTokens; }
  [[nodiscard]] std::int32_t pages_each() const { return ceil_div(context, kPageSize); }
};

// Scores the last request again on the CPU.
bool matches_twin(const IndexScores& op) {
  const auto on_cpu = [](const TensorView& view) { return Tensor::copy_of(view, Device::cpu()); };
  const std::int64_t last = op.kv_last_page_len.shape[0] - 1;
  const std::int64_t page_count = op.kv_indices.shape[0] / (last + 1);
  const Tensor listed = on_cpu(op.kv_indices.slice(0, last * page_count, page_count));
  const TensorView pages = op.index_cache.reshape({op.index_cache.shape[0], op.index_cache.strides[0]});
  const Tensor cache =
      gather_rows(pages, {listed.as<std::int32_t>(), listed.as<std::int32_t>() + page_count});
  std::iota(listed.as<std::int32_t>(), listed.as<std::int32_t>() + page_count, 0);
  const Tensor scores(DType::f32, {1, op.scores.shape[1]});
  const Tensor length(DType::i32, {1});
  Dims cache_shape = op.index_cache.shape;
  cache_shape[0] = page_count;
  run(IndexScores{on_cpu(op.q.slice(0, last, 1)), cache.view().reshape(cache_shape),
                  on_cpu(op.qo_indptr.slice(0, 0, 2)), on_cpu(op.kv_indptr.slice(0, 0, 2)), listed,
                  on_cpu(op.kv_last_page_len.slice(0, last, 1)), scores, length, op.max_kv_length});
  return same_bytes(on_cpu(op.scores.slice(0, last, 1)), scores) &&
         same_bytes(on_cpu(op.lengths.slice(0, last, 1)), length);
}

// `op` has its outputs. Each launch gets its own queries and cache.
template <class Op>
Problem make(Pools& pools, const Batch& batch, Op op, const Outputs& outputs) {
  const auto offsets = [&](std::int32_t each) {
    std::vector<std::int32_t> values{0};
    while (std::ssize(values) <= batch.requests) values.push_back(values.back() + each);
    return pools.indices(values);
  };
  std::vector<std::int32_t> pages(std::int64_t{batch.requests} * batch.pages_each());
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(batch.context));
  op.qo_indptr = offsets(batch.rows_each);
  op.kv_indptr = offsets(batch.pages_each());
  op.kv_indices = pools.indices(pages);
  op.kv_last_page_len = pools.indices(std::vector(batch.requests, (batch.context - 1) % kPageSize + 1));
  op.max_kv_length = batch.context;

  const std::int64_t key_bytes = batch.requests * batch.blocks() * kIndexHeadSize * 2;
  const Rotation rotation = Rotation::of_inputs(key_bytes);
  const Copies q = pools.random(DType::bf16, {batch.rows(), kIndexHeads, kIndexHeadSize}, rotation.copies);
  const Copies cache = pools.random(
      DType::bf16, {std::ssize(pages), kPageSize / kIndexBlockTokens, kIndexHeadSize}, rotation.copies);
  const double mean_blocks = (batch.context - batch.rows_each / 2.0) / kIndexBlockTokens;
  const Work work{static_cast<double>(key_bytes), 2.0 * q[0].elements() * mean_blocks};
  const auto op_on = [=](int copy) {
    Op own = op;
    own.q = q[copy];
    own.index_cache = cache[copy];
    return own;
  };
  Problem problem = make_problem(pools, rotation, work, outputs, op_on);
  if constexpr (std::is_same_v<Op, IndexScores>) {
    if (batch.rows_each == 1) problem.matches_twin = [=] { return matches_twin(op_on(0)); };
  }
  return problem;
}

Problem make_scores(Pools& pools, const Batch& batch) {
  const IndexScores op{.scores = pools.scratch(DType::f32, {batch.rows(), batch.blocks()})[0],
                       .lengths = pools.scratch(DType::i32, {batch.rows()})[0]};
  // The earlier rows of a prefill leave their last scores unwritten.
  const TensorView written = op.scores.slice(0, batch.rows_each == 1 ? 0 : batch.rows() - 1,
                                             batch.rows_each == 1 ? batch.rows() : 1);
  return make(pools, batch, op, {{written, op.lengths}});
}

Problem make_select(Pools& pools, const Batch& batch) {
  const IndexSelect op{.blocks = pools.scratch(DType::i32, {batch.rows(), kChosenBlocks})[0]};
  return make(pools, batch, op, {{op.blocks}});
}

std::vector<Case> cases_of(std::string_view family, Problem (*make_one)(Pools&, const Batch&),
                           bool benchmarked) {
  std::vector<Case> list;
  const auto add = [&](const std::string& size, const Batch& batch, bool has_peer) {
    list.push_back({.family = std::string(family),
                    .name = fmt::format("{}/{}_ctx{}", family, size, batch.context),
                    .benchmarked = benchmarked && has_peer,
                    .make = [=](Pools& pools) { return make_one(pools, batch); }});
  };
  for (const std::int32_t context : {8192, 32768, 262144}) {
    for (const std::int32_t requests : {1, 4, 16, 64}) {
      add(fmt::format("b{}", requests), {context, requests, 1}, requests != 4);
    }
    for (const std::int32_t rows : {4, 16, 64, 512}) add(fmt::format("q{}", rows), {context, 1, rows}, false);
  }
  return list;
}

// A chunk of a long prompt, and decoding past 8K.
std::vector<Case> flash_next_cases() {
  std::vector<Case> list;
  for (const Batch& batch : {Batch{8192, 1, 8192}, Batch{32768, 1, 8192}, Batch{16384, 1, 1}}) {
    list.push_back({.family = kHybridShapes,
                    .name = fmt::format("{}/q{}_ctx{}", IndexSelect::kName, batch.rows_each, batch.context),
                    .make = [=](Pools& pools) { return make_select(pools, batch); }});
  }
  return list;
}

const Registration kFlashNextCases(IndexSelect::kName, flash_next_cases);
const Registration kScoresCases(IndexScores::kName,
                                [] { return cases_of(IndexScores::kName, make_scores, true); });
const Registration kSelectCases(IndexSelect::kName,
                                [] { return cases_of(IndexSelect::kName, make_select, false); });

}  // namespace
}  // namespace samebits::bench
