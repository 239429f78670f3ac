// sparse_attention at Qwen3.8-Flash-Next's geometry, and the same with its slots given or looked up in the
// loop.
#include "samebits/sparse_attention.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "contract/families/attention/sparse_lookup.hpp"
#include "core/has_cuda.hpp"
#include "core/portable.hpp"
#include "samebits/token_lists.hpp"

namespace samebits::bench {
namespace {

constexpr std::int64_t kHeads = 24;
constexpr std::int64_t kKvHeads = 2;
constexpr std::int64_t kHeadSize = 256;
constexpr std::int32_t kPageSize = 1568;
constexpr std::int32_t kRatio = 4;
constexpr std::int32_t kBlocks = 512;
constexpr std::int64_t kWidth = (kBlocks + 1) * kRatio - 1;
constexpr std::int64_t kTokenValues = kKvHeads * 2 * kHeadSize;

// The peer starts from tokens, so the first includes the launch that resolves them.
enum class Start : std::uint8_t { tokens, slots, tokens_in_loop };
constexpr std::array kFamilies{"sparse_attention", "sparse_attention_from_slots",
                               "sparse_attention_looking_up"};

// Uniformly random blocks in ascending order, for each list. The last position has no tail.
std::vector<std::int32_t> random_tokens(std::int64_t lists, std::int32_t context, std::mt19937& engine) {
  std::vector<std::int32_t> blocks(context / kRatio);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::vector<std::int32_t> tokens;
  for (std::int64_t list = 0; list < lists; ++list) {
    for (std::size_t i = 0; i < kBlocks; ++i)
      std::swap(blocks[i], blocks[i + engine() % (blocks.size() - i)]);
    std::sort(blocks.begin(), blocks.begin() + kBlocks);
    for (std::int32_t i = 0; i < kBlocks * kRatio; ++i)
      tokens.push_back(blocks[i / kRatio] * kRatio + i % kRatio);
    tokens.insert(tokens.end(), kRatio - 1, -1);
  }
  return tokens;
}

// The last row, over a cache of just its own tokens.
bool matches_twin(const SparseAttention& op, const TensorView& cache) {
  const std::int64_t last = op.out.shape[0] - 1;
  const auto row = [&](const TensorView& view) {
    return Tensor::copy_of(view.slice(0, last, 1), Device::cpu());
  };
  const Tensor slots = row(op.queries.slots);
  const std::span listed(slots.as<std::int32_t>(), std::size_t{kBlocks} * kRatio);
  const Tensor own = gather_rows(cache.reshape({cache.elements() / kTokenValues, kTokenValues}),
                                 {listed.begin(), listed.end()});
  std::iota(listed.begin(), listed.end(), 0);
  const TensorView page = own.view().reshape({1, std::ssize(listed), kKvHeads, 2 * kHeadSize});
  const Tensor expected(op.out.dtype, {1, kHeads, kHeadSize});
  run(SparseAttention{
      {row(op.queries.q), page.slice(3, 0, kHeadSize), page.slice(3, kHeadSize, kHeadSize), slots},
      expected,
      row(op.gate.value())});
  return same_bytes(row(op.out).view().reshape({kHeads, kHeadSize}),
                    expected.view().reshape({kHeads, kHeadSize}));
}

Problem make(Pools& pools, std::int32_t rows, std::int32_t context, Start start) {
  // Each launch has requests of its own, in pages that are shuffled over one large cache. Past that cache,
  // requests share pages, of which they then read so little that next to none is found in L2.
  constexpr std::int32_t kPages = 2048;
  const std::int64_t bytes = std::int64_t{rows} * kBlocks * kRatio * kTokenValues * 2;
  const Rotation rotation{Rotation::of_weights(bytes / 2).copies, true};
  const std::int32_t requests = rotation.copies * rows;
  const std::int32_t pages_each = ceil_div(context, kPageSize);
  std::mt19937 engine(context + rows);
  std::vector<std::int32_t> pages(std::int64_t{requests} * pages_each);
  for (std::size_t i = 0; i < pages.size(); ++i) pages[i] = static_cast<std::int32_t>(i % kPages);
  std::ranges::shuffle(pages, engine);
  std::vector<std::int32_t> counting(requests + 1);
  std::iota(counting.begin(), counting.end(), 0);
  const TensorView owners = pools.indices(counting);
  for (std::int32_t& entry : counting) entry *= pages_each;
  const PageTable table{owners.slice(0, 0, requests), pools.indices(counting), pools.indices(pages),
                        kPageSize, kPages};

  const TensorView tokens =
      pools.indices(random_tokens(requests, context, engine)).reshape({requests, kWidth});
  const TensorView slots = pools.scratch(DType::i32, tokens.shape)[0];
  run(ResolveSlots{tokens, slots, table});
  const TensorView cache = pools.random(DType::bf16, {kPages, kPageSize, kKvHeads, 2 * kHeadSize})[0];
  const Dims queries{rows, kHeads, kHeadSize};
  const Copies q = pools.random(DType::bf16, queries, rotation.copies);
  const Copies gate = pools.random(DType::bf16, queries, rotation.copies);
  const TensorView out = pools.scratch(DType::bf16, queries)[0];
  const auto own = [rows](const TensorView& all, int copy) {
    return all.slice(0, std::int64_t{copy} * rows, rows);
  };
  const auto op_on = [=](int copy) {
    return SparseAttention{
        {q[copy], cache.slice(3, 0, kHeadSize), cache.slice(3, kHeadSize, kHeadSize), own(slots, copy)},
        out,
        gate[copy]};
  };
  const auto table_of = [=](int copy) {
    PageTable of_copy = table;
    of_copy.requests = own(table.requests, copy);
    return of_copy;
  };

  const Work work{static_cast<double>(bytes), 4.0 * queries.product() * kBlocks * kRatio};
  Problem problem = make_problem(pools, rotation, work, {{out}}, op_on);
  problem.matches_twin = [=] { return matches_twin(op_on(0), cache); };
  if (start == Start::tokens) {
    problem.launch = [=, attend = problem.launch](int copy, std::string_view variant, Stream stream) {
      run(ResolveSlots{own(tokens, copy % rotation.copies), own(slots, copy % rotation.copies),
                       table_of(copy % rotation.copies)},
          {.stream = stream});
      attend(copy, variant, stream);
    };
  }
  if constexpr (kHasCuda) {
    if (start != Start::tokens_in_loop) return problem;
    const Plan planned = plan(op_on(0));
    const std::span workspace = pools.workspace(planned.workspace_bytes);
    problem.variants = {planned.variant};
    problem.launch = [=](int index, std::string_view /*variant*/, Stream stream) {
      SparseAttention op = op_on(index % rotation.copies);
      op.queries.slots = own(tokens, index % rotation.copies);
      contract::attend_looking_up(op, table_of(index % rotation.copies),
                                  {stream, workspace, planned.variant});
    };
  }
  return problem;
}

// Rows of one prompt. Their lists overlap in a cache that has just been written, so the order of the work
// decides how much of it is found in L2.
Problem make_prefill(Pools& pools, std::int32_t rows, std::int32_t context) {
  std::mt19937 engine(context + rows);
  const TensorView slots = pools.indices(random_tokens(rows, context, engine)).reshape({rows, kWidth});
  const Copies cache =
      pools.random(DType::bf16, {ceil_div(context, kPageSize), kPageSize, kKvHeads, kHeadSize}, 2);
  const Dims queries{rows, kHeads, kHeadSize};
  const Copies inputs = pools.random(DType::bf16, queries, 2);
  const SparseAttention op{
      {inputs[0], cache[0], cache[1], slots}, pools.scratch(DType::bf16, queries)[0], inputs[1]};
  const Work work{2.0 * context * kTokenValues, 4.0 * queries.product() * kBlocks * kRatio};
  return make_problem(pools, {}, work, {{op.out}}, [=](int) { return op; });
}

std::vector<Case> cases() {
  constexpr std::int32_t kSweptContext = 32768;
  std::vector<Case> list;
  const auto add = [&](std::int32_t rows, std::int32_t context, Start start, bool benchmarked) {
    const char* family = kFamilies.at(static_cast<int>(start));
    list.push_back({.family = family,
                    .name = fmt::format("{}/b{}_ctx{}", family, rows, context),
                    .benchmarked = benchmarked,
                    .make = [=](Pools& pools) { return make(pools, rows, context, start); },
                    .swept = start == Start::tokens && context == kSweptContext});
  };
  for (const std::int32_t rows : {1, 16, 64}) {
    for (const std::int32_t context : {8192, kSweptContext, 262144}) add(rows, context, Start::tokens, true);
    for (const Start start : {Start::slots, Start::tokens_in_loop}) add(rows, kSweptContext, start, true);
  }
  for (const std::int32_t rows : {2, 4, 8, 24, 32, 48, 96, 128, 256})
    add(rows, kSweptContext, Start::tokens, false);
  for (const std::int32_t rows : {1024, 8192}) {
    list.push_back({.family = kHybridShapes,
                    .name = fmt::format("sparse_attention/q{}_ctx{}", rows, kSweptContext),
                    .make = [=](Pools& pools) { return make_prefill(pools, rows, kSweptContext); }});
  }
  return list;
}

const Registration kCases(SparseAttention::kName, cases);

}  // namespace
}  // namespace samebits::bench
