// IndexScores and IndexSelect.
#include <fmt/core.h>

#include "families/attention/attention_batch.hpp"
#include "families/families.hpp"
#include "reference/indexer.hpp"
#include "samebits/indexer.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Values = std::vector<double>;

constexpr std::int64_t kSize = kIndexHeadSize;

struct Shape {
  std::string name;
  DType dtype;
  int page_size;
  std::vector<Request> requests;
  bool small = false;

  [[nodiscard]] PagedBatch batch() const { return {requests, page_size}; }
  [[nodiscard]] int longest() const { return std::ranges::max(requests, {}, &Request::length).length; }
};

// For each request, the cache's row of each whole block.
std::vector<std::vector<std::int64_t>> block_rows(const Shape& shape, int draw) {
  std::vector<std::vector<std::int64_t>> all;
  for (const std::vector<std::int64_t>& slots : shape.batch().slots(draw)) {
    std::vector<std::int64_t>& rows = all.emplace_back();
    for (std::size_t last = 3; last < slots.size(); last += 4) rows.push_back(slots[last] / 4);
  }
  return all;
}

// Their products and sums are exact, so float64 has the same ties.
void small_integers(const TensorView& view, const Draw& draw) {
  for (std::int64_t i = 0; i < view.elements(); ++i) {
    set_value(view, i, static_cast<float>(random_bits(draw.seed, i) % 5) - 2);
  }
}

// Unused rows of the cache hold NaN.
Case inputs_of(const Shape& shape, const Fill& fill) {
  const Fill cache_fill = [=](const TensorView& cache, const Draw& draw) {
    const Tensor values(cache.dtype, cache.shape);
    fill(values, draw);
    fill_bytes(cache, kPoison);
    for (const std::vector<std::int64_t>& rows : block_rows(shape, draw.number)) {
      for (const std::int64_t row : rows) {
        std::copy_n(values.as<std::uint16_t>() + row * kSize, kSize, cache.as<std::uint16_t>() + row * kSize);
      }
    }
  };
  const PagedBatch batch = shape.batch();
  Case result{.name = fmt::format("{}_p{}_{}", shape.name, shape.page_size, to_string(shape.dtype)),
              .operands = batch.descriptions(),
              .small = shape.small};
  result.operands.push_back(
      input("q", shape.dtype, {batch.rows(), kIndexHeads, kSize}, fill).by_row().spaced(kSize));
  result.operands.push_back(input("index_cache", shape.dtype,
                                  {batch.pages(), shape.page_size / kIndexBlockTokens, kSize}, cache_fill)
                                .spaced(64));
  return result;
}

// For each row, score(q, key) of each block that it sees.
template <class Score>
std::vector<Values> visible_scores(const Views& v, const Shape& shape, const Score& score) {
  const Values q = values_of(v["q"]);
  const Values cache = values_of(v["index_cache"]);
  const auto blocks = block_rows(shape, 0);
  std::vector<Values> rows;
  for (std::size_t request = 0; request < blocks.size(); ++request) {
    const auto [count, end] = shape.requests[request];
    for (int context = end - count + 1; context <= end; ++context) {
      const auto heads = std::span(q).subspan(rows.size() * kIndexHeads * kSize, kIndexHeads * kSize);
      Values& row = rows.emplace_back();
      for (int block = 0; block < context / kIndexBlockTokens; ++block) {
        row.push_back(score(heads, std::span(cache).subspan(blocks[request][block] * kSize, kSize)));
      }
    }
  }
  rows.resize(v["q"].shape[0]);  // Padding rows see nothing.
  return rows;
}

// That of docs/orders/indexer.md.
double score_bound(std::span<const double> q, std::span<const double> key) {
  double magnitude = 0;
  for (std::size_t i = 0; i < q.size(); ++i) magnitude += std::abs(q[i] * key[i % kSize]);
  return 88 * kF32Roundoff * magnitude / std::sqrt(double{kSize});
}

std::vector<Expectation> score_expectations(const Views& v, const Shape& shape) {
  const std::vector<Values> exact = visible_scores(v, shape, reference::index_score);
  const std::vector<Values> bounds = visible_scores(v, shape, score_bound);
  Expectation scores{"scores", values_of(v["scores"]), Values(v["scores"].elements())};
  Expectation lengths{"lengths"};
  for (std::size_t row = 0; row < exact.size(); ++row) {
    std::ranges::copy(exact[row], &scores.exact[row * v["scores"].shape[1]]);
    std::ranges::copy(bounds[row], &scores.bound[row * v["scores"].shape[1]]);
    lengths.exact.push_back(static_cast<double>(exact[row].size()));
  }
  return {scores, lengths};
}

Case scores_case(const Shape& shape) {
  Case result = inputs_of(shape, bell());
  const std::int64_t rows = shape.batch().rows();
  const int limit = shape.longest() + 300;
  result.operands.push_back(state("scores", f32, {rows, limit / kIndexBlockTokens}).by_row().spaced(3, 1));
  result.operands.push_back(output("lengths", i32, {rows}).by_row());
  result.bind = [limit](const Views& v) {
    return IndexScores{v["q"],         v["index_cache"], v["qo_indptr"],
                       v["kv_indptr"], v["kv_indices"],  v["kv_last_page_len"],
                       v["scores"],    v["lengths"],     limit};
  };
  result.reference = [shape](const Views& v) { return score_expectations(v, shape); };
  return result;
}

// A high `limit` makes the pieces short.
Case select_case(const Shape& shape, std::int64_t chosen, std::int64_t limit) {
  Case result = inputs_of(shape, small_integers);
  result.operands.push_back(output("blocks", i32, {shape.batch().rows(), chosen}).by_row().spaced(1));
  result.bind = [limit](const Views& v) {
    return IndexSelect{v["q"],          v["index_cache"],      v["qo_indptr"], v["kv_indptr"],
                       v["kv_indices"], v["kv_last_page_len"], v["blocks"],    limit};
  };
  result.reference = [=](const Views& v) {
    Expectation blocks{"blocks"};
    for (const Values& row : visible_scores(v, shape, reference::index_score)) {
      std::ranges::copy(reference::best_blocks(row, chosen), std::back_inserter(blocks.exact));
    }
    return std::vector{blocks};
  };
  return result;
}

template <class Op>
void bake_lengths(Op op, Session& session) {
  op.kv_last_page_len = session.snapshot(op.kv_last_page_len);
  session.run(op);
}

void rotate_heads(IndexScores op, Session& session) {
  const TensorView q = session.scratch(op.q.dtype, op.q.shape);
  for (int head = 0; head < kIndexHeads; ++head) {
    session.copy(op.q.slice(1, head, 1), q.slice(1, (head + 1) % kIndexHeads, 1));
  }
  op.q = q;
  session.run(op);
}

void read_page_zero(IndexScores op, Session& session) {
  op.kv_indices = session.scratch(i32, op.kv_indices.shape);
  fill_bytes(op.kv_indices, 0, session.stream());
  session.run(op);
}

// As if every last page were empty.
void skip_last_pages(IndexSelect op, Session& session) {
  op.kv_last_page_len = session.scratch(i32, op.kv_last_page_len.shape);
  fill_bytes(op.kv_last_page_len, 0, session.stream());
  session.run(op);
}

std::vector<Request> mixed() { return {{1, 1300}, {70, 530}, {0, 64}, {3, 3}, {17, 270}, {4, 1026}}; }

}  // namespace

Spec index_scores_spec() {
  // Each length of `edges` adds one thing: a block, a second warp or tile, or a tile for each stage.
  const std::vector<Request> edges{{1, 3}, {1, 4}, {1, 67}, {1, 68}, {1, 259}, {1, 260}, {1, 1028}};
  std::vector<Request> many(150);
  for (int i = 0; i < std::ssize(many); ++i) many[i] = {i % 7, 6 + i * 29 % 300};
  // Parts of it are plain decoding. With its two padding rows the whole has as many rows as requests too.
  std::vector<Request> decoding(70);
  for (int i = 0; i < std::ssize(decoding); ++i) decoding[i] = {i < 2 ? 0 : 1, 1 + i * 53 % 700};
  const char* chunk = "chunk_p48_f16";
  Spec spec{IndexScores::kName,
            {scores_case({"edges", bf16, 16, edges, true}),
             scores_case({"chunk", f16, 48, {{30, 280}, {1, 21}}, true}),
             scores_case({"mixed", bf16, 400, mixed()}), scores_case({"many", f16, 16, many}),
             scores_case({"batch", bf16, 80, decoding}),
             // Qwen3.8-Flash-Next's contexts, up to its last position.
             scores_case({"decode", bf16, 1568, {{1, 8192}, {1, 262144}, {2, 32769}}}),
             scores_case({"prefill", bf16, 784, {{130, 4200}}})},
            {{"heads added in another order", Gate::bits, chunk, rotate_heads},
             {"the page table ignored", Gate::accuracy, chunk, read_page_zero},
             {"lengths baked into the graph", Gate::graphs, chunk, bake_lengths<IndexScores>}}};
  spec.products = Products::sixteen_bit;
  return spec;
}

Spec index_select_spec() {
  const char* chunk = "chunk_p48_f16";
  Spec spec{IndexSelect::kName,
            {select_case({"chunk", f16, 48, {{30, 280}, {1, 21}}, true}, 16, 300),
             select_case({"pieces", bf16, 400, mixed()}, 100, 1 << 21),
             select_case({"decode", bf16, 1568, {{1, 2051}, {1, 262144}, {1, 2052}}}, 512, 262144)},
            {{"the last page's blocks unseen", Gate::accuracy, chunk, skip_last_pages},
             {"lengths baked into the graph", Gate::graphs, chunk, bake_lengths<IndexSelect>}}};
  spec.products = Products::sixteen_bit;
  return spec;
}

}  // namespace samebits::contract
