#include <fmt/core.h>

#include "core/portable.hpp"
#include "families/families.hpp"
#include "reference/indexer.hpp"
#include "samebits/indexer.hpp"
#include "samebits/rope.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Values = std::vector<double>;

constexpr std::int64_t kSize = kIndexHeadSize;

// Each request has the same number of rows, and its own ring and pages, so that requests can be cut out.
struct Shape {
  int requests, rows_each, page_size, pages_each, ring_size, rotary_size;
  DType in, out;

  [[nodiscard]] int positions() const { return page_size * pages_each; }
  // Request 0 is the longest. Some have fewer tokens than rows, and so start with padding.
  [[nodiscard]] int tokens(int draw, std::int64_t request) const {
    return positions() - static_cast<int>((request * 37 + std::int64_t{draw} * 6) % positions());
  }
  // Among the request's own.
  [[nodiscard]] int page(int draw, int index) const { return (pages_each - 1 - index + draw) % pages_each; }
};

std::vector<Operand> descriptions(const Shape& shape) {
  // make(list, draw, place in the window, tokens) adds one request's entries.
  const auto table = [&](const char* name, std::int64_t leading_zeros, int each, auto make) {
    return description(name, std::int64_t{shape.requests} * each + leading_zeros,
                       [=](int draw, Window window) {
                         std::vector<std::int32_t> list(leading_zeros);
                         const int requests = static_cast<int>(window.count / shape.rows_each);
                         for (int i = 0; i < requests; ++i) {
                           make(list, draw, i, shape.tokens(draw, window.first / shape.rows_each + i));
                         }
                         list.resize(leading_zeros + std::int64_t{requests} * each, -1);
                         return list;
                       });
  };
  using List = std::vector<std::int32_t>;
  return {
      table("qo_indptr", 1, 1,
            [=](List& list, int, int, int) { list.push_back(list.back() + shape.rows_each); }),
      table("kv_indptr", 1, 1,
            [=](List& list, int, int, int tokens) {
              list.push_back(list.back() + ceil_div(tokens, shape.page_size));
            }),
      table("kv_indices", 0, shape.pages_each,
            [=](List& list, int draw, int place, int tokens) {
              for (int i = 0; i < ceil_div(tokens, shape.page_size); ++i) {
                list.push_back(place * shape.pages_each + shape.page(draw, i));
              }
            }),
      table("kv_last_page_len", 0, 1,
            [=](List& list, int, int, int tokens) { list.push_back((tokens - 1) % shape.page_size + 1); }),
      table("ring_ids", 0, 1, [](List& list, int, int place, int) { list.push_back(place); })};
}

// The bound is that of docs/orders/indexer.md. `magnitudes` are x before any terms of a mean cancelled.
void encode(Expectation& target, std::int64_t head, const Values& x, const Values& magnitudes,
            const Values& weight, std::span<const double> turns) {
  constexpr double kEpsilon = 1e-6;
  std::ranges::copy(reference::index_encode(x, weight, turns, kEpsilon), &target.exact[head * kSize]);
  const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / kSize + kEpsilon);
  const auto size = [&](std::size_t i) { return magnitudes[i] / rms * std::abs(1 + weight[i]); };
  for (std::size_t i = 0; i < kSize; ++i) {
    const double pair = i < turns.size() ? size((i + turns.size() / 2) % turns.size()) : 0;
    target.bound[head * kSize + i] = 24 * kF32Roundoff * (size(i) + pair);
  }
}

// The mean of `count` heads, which head(i) points to, and the mean of their magnitudes.
template <class Head>
std::pair<Values, Values> mean_of(int count, const Head& head) {
  Values mean(kSize);
  Values magnitudes(kSize);
  for (int i = 0; i < count; ++i) {
    for (int column = 0; column < kSize; ++column) {
      mean[column] += head(i)[column] / count;
      magnitudes[column] += std::abs(head(i)[column]) / count;
    }
  }
  return {mean, magnitudes};
}

std::vector<Expectation> expectations(const Views& v, const Shape& shape) {
  const Values q = values_of(v["q"]);
  const Values k = values_of(v["k"]);
  const Values q_weight = values_of(v["q_weight"]);
  const Values k_weight = values_of(v["k_weight"]);
  const Values table = values_of(v["rope_table"]);
  const auto turns = [&](std::size_t position) {
    return std::span(table).subspan(position * shape.rotary_size, shape.rotary_size);
  };
  Expectation q_out{"q_out", Values(q.size()), Values(q.size())};
  Expectation cache{"index_cache", values_of(v["index_cache"]), Values(v["index_cache"].elements())};
  Expectation rings{"raw_keys", values_of(v["raw_keys"])};
  const std::int64_t page_blocks = shape.page_size / kIndexBlockTokens;
  // A token at a time, as in decoding.
  for (std::int64_t row = 0; row < v["q"].shape[0]; ++row) {
    const std::int64_t request = row / shape.rows_each;
    const int position = shape.tokens(0, request) - shape.rows_each + static_cast<int>(row % shape.rows_each);
    if (position < 0) continue;
    const auto kept = [&](int token) {
      return &rings.exact[(request * shape.ring_size + token % shape.ring_size) * kSize];
    };
    for (std::int64_t head = row * kIndexHeads; head < (row + 1) * kIndexHeads; ++head) {
      const auto [x, magnitudes] = mean_of(1, [&](int) { return &q[head * kSize]; });
      encode(q_out, head, x, magnitudes, q_weight, turns(position));
    }
    if (position % 4 == 3) {
      const auto [x, magnitudes] =
          mean_of(4, [&](int i) { return i == 0 ? &k[row * kSize] : kept(position - i); });
      const std::int64_t page = request * shape.pages_each + shape.page(0, position / shape.page_size);
      encode(cache, page * page_blocks + position / 4 % page_blocks, x, magnitudes, k_weight,
             turns(position - 3));
    }
    std::copy_n(&k[row * kSize], kSize, kept(position));
  }
  return {q_out, cache, rings};
}

Case case_of(const Shape& shape) {
  const std::int64_t rows = std::int64_t{shape.requests} * shape.rows_each;
  const Dims heads{rows, kIndexHeads, kSize};
  const Fill rope_table = [](const TensorView& view, const Draw&) {
    copy(make_rope_table({.positions = view.shape[0], .rotary_size = view.shape[1], .theta = 1e7}), view);
  };
  Case result{.name = fmt::format("b{}_q{}_p{}_{}_to_{}", shape.requests, shape.rows_each, shape.page_size,
                                  to_string(shape.in), to_string(shape.out)),
              .operands = descriptions(shape),
              .reference = [shape](const Views& v) { return expectations(v, shape); },
              .small = rows < 100 && shape.page_size < 100};
  result.operands.insert(
      result.operands.end(),
      {input("q", shape.in, heads).with({{kSize + 5, kNan}}).by_row().spaced(kSize),
       input("k", shape.in, {rows, kSize}).by_row().spaced(kIndexHeads * kSize),
       input("q_weight", shape.in, {kSize}, bell(0.2F)), input("k_weight", bf16, {kSize}, bell(0.2F)),
       input("rope_table", f32, {shape.positions(), shape.rotary_size}, rope_table),
       state("raw_keys", shape.in, {shape.requests, shape.ring_size, kSize})
           .by_row(0, shape.rows_each)
           .spaced(8),
       state("index_cache", shape.out, {shape.requests, shape.positions() / kIndexBlockTokens, kSize})
           .by_row(0, shape.rows_each),
       output("q_out", shape.out, heads).by_row().spaced(8)});
  result.bind = [shape](const Views& v) {
    const TensorView cache = v["index_cache"].reshape(
        {v["index_cache"].shape[0] * shape.pages_each, shape.page_size / kIndexBlockTokens, kSize});
    return IndexPrepare{
        v["q"],         v["k"],         v["q_weight"],   v["k_weight"],         v["rope_table"],
        v["qo_indptr"], v["kv_indptr"], v["kv_indices"], v["kv_last_page_len"], v["ring_ids"],
        v["raw_keys"],  cache,          v["q_out"]};
  };
  return result;
}

// What a race between a chunk's first and last rows would give.
void refill_rings_before_reading(IndexPrepare op, Session& session) {
  session.run(op);
  session.run(op);
}

void swap_weights(IndexPrepare op, Session& session) {
  std::swap(op.q_weight, op.k_weight);
  session.run(op);
}

void bake_positions(IndexPrepare op, Session& session) {
  op.kv_last_page_len = session.snapshot(op.kv_last_page_len);
  session.run(op);
}

}  // namespace

Spec index_prepare_spec() {
  const char* chunks = "b9_q10_p16_f32_to_f32";
  return {IndexPrepare::kName,
          {case_of({9, 10, 16, 3, 5, 32, f32, f32}), case_of({70, 1, 48, 2, 3, 128, f16, f16}),
           case_of({8, 4, 16, 2, 8, 16, f16, f32}),
           // Qwen3.8-Flash-Next's decoding and prefill.
           case_of({16, 1, 1568, 2, 4, 64, bf16, bf16}), case_of({3, 301, 400, 2, 4, 64, bf16, f32})},
          {{"a ring refilled before it is read", Gate::bits, chunks, refill_rings_before_reading},
           {"the norms' weights swapped", Gate::accuracy, chunks, swap_weights},
           {"positions baked into the graph", Gate::graphs, chunks, bake_positions}}};
}

}  // namespace samebits::contract
