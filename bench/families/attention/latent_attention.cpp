// Latent attention alone, from absorbed queries, in pages of 64 tokens.
#include "samebits/latent_attention.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "bench/cases.hpp"
#include "bench/samples.hpp"
#include "samebits/rope.hpp"

namespace samebits::bench {
namespace {

constexpr std::int32_t kPageSize = 64;
constexpr std::int32_t kChosen = 2048;
constexpr float kScale = 1.0F / 24;

struct Shape {
  const char* family;
  std::int32_t rows, heads, context;
  std::int64_t width = kLatentRowSize;
  bool is_sparse = false;
  bool is_prefill = false;  // All rows are of one request.

  [[nodiscard]] std::int32_t keys() const { return is_sparse ? kChosen : context; }
  [[nodiscard]] std::int64_t row_bytes() const { return width == kLatentRowSize ? 2 * width : width; }
};

std::vector<std::int32_t> counting(std::int64_t count, std::int32_t step = 1) {
  std::vector<std::int32_t> values(count);
  for (std::int32_t i = 0; i < count; ++i) values[i] = i * step;
  return values;
}

// Any bytes would not do, since a scale can be NaN. A CPU only lists the cases.
TensorView random_cache(Pools& pools, std::int64_t pages, std::int64_t width) {
  if (width == kLatentRowSize) return pools.random(DType::bf16, {pages, kPageSize, width})[0];
  const TensorView cache = pools.scratch(DType::u8, {pages, kPageSize, width})[0];
  if (!cache.device.is_cuda()) return cache;
  const std::int64_t rows = pages * kPageSize;
  const Dims q{rows, 1, kLatentRotarySize};
  const Tensor table = Tensor::copy_of(make_rope_table({1, kLatentRotarySize}), cache.device);
  run(LatentCacheWrite{pools.random(DType::bf16, {rows, kLatentRowSize})[0],
                       pools.random(DType::f32, {kLatentSize})[0], pools.random(DType::bf16, q)[0],
                       pools.indices(counting(rows, 0)), table, pools.indices(counting(rows)), cache,
                       pools.scratch(DType::bf16, q)[0]});
  synchronize(cache.device);
  return cache;
}

// One at random from each of 2,048 equal parts of the context.
std::vector<std::int32_t> random_tokens(std::int64_t lists, std::int32_t context, std::mt19937& engine) {
  std::vector<std::int32_t> tokens(lists * kChosen);
  for (std::size_t i = 0; i < tokens.size(); ++i)
    tokens[i] = static_cast<std::int32_t>(i % kChosen * (context / kChosen) + engine() % (context / kChosen));
  return tokens;
}

// The last row, over a cache of just its own keys.
bool matches_twin(const LatentAttention& op, std::int32_t keys) {
  const std::int64_t last = op.q.shape[0] - 1;
  const auto on_cpu = [](const TensorView& view) { return Tensor::copy_of(view, Device::cpu()); };
  const auto row = [&](const TensorView& view) { return on_cpu(view.slice(0, last, 1)); };
  const RowPlaces& places = op.places;
  const Tensor request = row(places.requests);
  const Tensor starts = on_cpu(places.kv_indptr);
  const Tensor pages = on_cpu(places.kv_indices);
  std::vector<std::int32_t> all = counting(keys);
  const Tensor tokens =
      op.tokens ? row(*op.tokens) : on_cpu(TensorView::packed(all.data(), DType::i32, {1, keys}));
  const Tensor slots(DType::i32, {1, keys});
  run(ResolveSlots{tokens, slots, {request, starts, pages, kPageSize, op.cache.shape[0]}});

  const Tensor own = gather_rows(op.cache.reshape({op.cache.shape[0] * kPageSize, op.cache.shape[2]}),
                                 {slots.as<std::int32_t>(), slots.as<std::int32_t>() + keys});
  const auto part = [&](std::int64_t first, std::int64_t count) {
    return TensorView::packed(&all[first], DType::i32, {count});
  };
  const Dims heads{op.q.shape[1], kLatentSize};
  const Tensor expected(op.out.dtype, {1, heads[0], heads[1]});
  run(LatentAttention{row(op.q),
                      own.view().reshape({1, keys, op.cache.shape[2]}),
                      {part(keys - 1, 1), part(0, 1), part(0, 2), part(0, 1)},
                      expected,
                      keys,
                      kScale});
  return same_bytes(row(op.out).view().reshape(heads), expected.view().reshape(heads));
}

// Each launch has requests of its own. Sparse ones share a pool of pages, of which each reads little.
Problem make(Pools& pools, const Shape& shape) {
  constexpr std::int64_t kMostSparsePages = 1 << 15;
  const std::int32_t owners = shape.is_prefill ? 1 : shape.rows;
  const std::int64_t queries = std::int64_t{shape.rows} * shape.heads;
  const std::int64_t cache_bytes =
      shape.row_bytes() * (shape.is_prefill ? shape.context : owners * shape.keys());
  const Work work{
      .bytes = static_cast<double>(cache_bytes + 2 * queries * (kLatentRowSize + kLatentSize)),
      .flops = 2.0 * static_cast<double>(queries) * shape.keys() * (kLatentRowSize + kLatentSize)};
  const Rotation rotation =
      Rotation::of_weights(shape.is_prefill ? static_cast<std::int64_t>(work.bytes) : cache_bytes);

  std::mt19937 engine(shape.rows + shape.heads);
  const std::int32_t requests = rotation.copies * owners;
  std::vector<std::int32_t> pages = counting(std::int64_t{requests} * (shape.context / kPageSize));
  const std::int64_t pool =
      shape.is_sparse ? std::min(std::ssize(pages), kMostSparsePages) : std::ssize(pages);
  for (std::int32_t& page : pages) page %= static_cast<std::int32_t>(pool);
  std::ranges::shuffle(pages, engine);
  std::vector<std::int32_t> owner_of_row = counting(std::int64_t{rotation.copies} * shape.rows);
  for (std::int32_t& owner : owner_of_row) owner /= shape.rows / owners;

  const TensorView cache = random_cache(pools, pool, shape.width);
  const RowPlaces all{pools.indices(std::vector(shape.rows, shape.context - 1)), pools.indices(owner_of_row),
                      pools.indices(counting(requests + 1, shape.context / kPageSize)), pools.indices(pages)};
  std::optional<TensorView> tokens;
  if (shape.is_sparse)
    tokens = pools.indices(random_tokens(std::ssize(owner_of_row), shape.context, engine))
                 .reshape({std::ssize(owner_of_row), kChosen});
  const Copies q = pools.random(DType::bf16, {shape.rows, shape.heads, kLatentRowSize}, rotation.copies);
  const TensorView out = pools.scratch(DType::bf16, {shape.rows, shape.heads, kLatentSize})[0];

  const auto op_on = [=](int copy) {
    const auto own = [&](const TensorView& rows) {
      return rows.slice(0, std::int64_t{copy} * shape.rows, shape.rows);
    };
    return LatentAttention{q[copy],
                           cache,
                           {all.positions, own(all.requests), all.kv_indptr, all.kv_indices},
                           out,
                           shape.context,
                           kScale,
                           tokens ? std::optional(own(*tokens)) : std::nullopt};
  };
  Problem problem = make_problem(pools, rotation, work, {{out}}, op_on);
  problem.matches_twin = [=] { return matches_twin(op_on(0), shape.keys()); };
  return problem;
}

std::vector<Case> cases() {
  constexpr const char* kDense = "mla_dense_decode";
  std::vector<Shape> shapes{{kDense, 1, 128, 8192},
                            {kDense, 32, 128, 4096},
                            {kDense, 128, 128, 4096},
                            {kDense, 1, 16, 8192},
                            {kDense, 32, 16, 4096}};
  for (const auto& [rows, heads] : {std::pair{1, 64}, {16, 64}, {128, 64}, {128, 128}}) {
    shapes.push_back({"mla_sparse_decode", rows, heads, 32768, kFp8LatentBytes, true});
    shapes.push_back({"mla_sparse_decode_nvfp4", rows, heads, 32768, kNvfp4LatentBytes, true});
  }
  for (const std::int32_t heads : {64, 128})
    shapes.push_back({"mla_sparse_prefill", 4096, heads, 32768, kLatentRowSize, true, true});

  const std::size_t benchmarked = shapes.size();
  for (const std::int32_t rows : {2, 4, 8, 24, 48}) {
    for (const std::int32_t heads : {16, 128}) shapes.push_back({kDense, rows, heads, 8192});
    shapes.push_back({"mla_sparse_decode", rows, 64, 32768, kFp8LatentBytes, true});
    shapes.push_back({"mla_sparse_decode_nvfp4", rows, 64, 32768, kNvfp4LatentBytes, true});
  }

  std::vector<Case> list;
  list.reserve(shapes.size());
  for (const Shape& shape : shapes) {
    list.push_back(
        {.family = shape.family,
         .name = fmt::format("{}/m{}_h{}_ctx{}", shape.family, shape.rows, shape.heads, shape.context),
         .benchmarked = list.size() < benchmarked,
         .make = [=](Pools& pools) { return make(pools, shape); }});
  }
  return list;
}

const Registration kCases(LatentAttention::kName, cases);

}  // namespace
}  // namespace samebits::bench
