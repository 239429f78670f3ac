#include "reference/token_indexer.hpp"

#include <fmt/core.h>

#include <functional>

#include "families/attention/token_rows.hpp"
#include "families/families.hpp"
#include "families/narrowing.hpp"
#include "harness/accuracy.hpp"
#include "ops/attention/token_indexer/op.hpp"
#include "reference/top_k.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Values = std::vector<double>;
constexpr float kEpsilon = 1e-6F;

// The inputs' mean is about their deviation, so its error counts as much as a value's own.
Expectation normed_keys(const Views& v) {
  const Values weights = values_of(v["weight"]);
  const Values biases = values_of(v["bias"]);
  Expectation keys{"k"};
  for (std::int64_t row = 0; row < v["k"].shape[0]; ++row) {
    const Values unit = reference::standardized(values_of(v["k"].slice(0, row, 1)), kEpsilon);
    for (std::size_t i = 0; i < unit.size(); ++i) {
      keys.exact.push_back(unit[i] * weights[i] + biases[i]);
      keys.bound.push_back(24 * kF32Roundoff *
                           ((std::abs(unit[i]) + 1) * std::abs(weights[i]) + std::abs(biases[i])));
    }
  }
  return keys;
}

Case norm_case(DType dtype, DType norm) {
  return {
      .name = std::string(to_string(dtype)),
      .operands = {state("k", dtype, {9, kTokenKeySize}, bell(1, 1)).with({{100, kNan}}).by_row().spaced(8),
                   input("weight", norm, {kTokenKeySize}), input("bias", norm, {kTokenKeySize})},
      .bind =
          [](const Views& v) {
            return KeyNorm{v["k"], v["weight"], v["bias"], kEpsilon};
          },
      .reference = [](const Views& v) { return std::vector{normed_keys(v)}; },
      .small = true};
}

std::vector<Expectation> expected_write(bool interleaved, const Views& v) {
  Expectation q{"q", values_of(v["q"]), Values(v["q"].elements())};
  rotate_columns(q, kTokenKeySize, 0, interleaved, v);
  Expectation keys = normed_keys(v);
  keys.bound = bound_after_narrowing(keys, v["k"].dtype);
  rotate_columns(keys, kTokenKeySize, 0, interleaved, v);
  return {q, after_writing({"index_cache", values_of(v["index_cache"])}, keys, v)};
}

Case write_case(std::int64_t rows, std::int64_t heads, DType dtype, DType norm, bool interleaved) {
  Case result{.name = fmt::format("m{}_h{}_{}", rows, heads, to_string(dtype)),
              .operands = new_rows(rows),
              .bind =
                  [interleaved](const Views& v) {
                    return TokenKeyWrite{v["q"],     v["k"],     v["weight"],      v["bias"], v["positions"],
                                         v["table"], v["slots"], v["index_cache"], kEpsilon,  interleaved};
                  },
              .reference = std::bind_front(expected_write, interleaved),
              .small = rows < 10};
  result.operands.insert(
      result.operands.end(),
      {state("q", dtype, {rows, heads, kTokenKeySize}).by_row().spaced(8),
       input("k", dtype, {rows, kTokenKeySize}, bell(1, 1)).with({{100, kNan}}).by_row().spaced(3, 1),
       input("weight", norm, {kTokenKeySize}), input("bias", norm, {kTokenKeySize}),
       state("index_cache", dtype, {rows, kWrittenPageSize, kTokenKeySize}).by_row().spaced(8)});
  return result;
}

// Small whole numbers make every sum exact, and many scores equal.
void fill_whole(const TensorView& view, const Draw& draw) {
  for (std::int64_t i = 0; i < view.elements(); ++i)
    set_value(view, i, static_cast<float>(random_bits(draw.seed, i) % 5) - 2);
}

Case inputs_of(const char* name, const TokenPages& pages, std::int64_t heads, DType dtype, DType weights,
               const Fill& fill) {
  const auto fill_cache = [fill](const TensorView& cache, const Draw& draw) {
    fill(cache, draw);
    fill_bytes(cache.slice(0, 0, 1), kPoison);
  };
  Case result{.name = fmt::format("{}_h{}_{}", name, heads, to_string(dtype)),
              .operands = pages.operands(),
              .small = pages.rows() < 10};
  result.operands.insert(
      result.operands.end(),
      {input("q", dtype, {pages.rows(), heads, kTokenKeySize}, fill).by_row().spaced(8),
       input("weights", weights, {pages.rows(), heads}, fill).by_row().spaced(3, 1),
       input("index_cache", dtype, {TokenPages::kPages, TokenPages::kPageSize, kTokenKeySize}, fill_cache)
           .spaced(8)});
  return result;
}

// With `magnitudes`, what the scores would be if no term cancelled another.
Values scores_of(const Views& v, std::int64_t row, std::int64_t limit, bool magnitudes = false) {
  const auto read = [&](const TensorView& view) {
    return magnitudes ? relative_bound(values_of(view), 1) : values_of(view);
  };
  const std::int64_t position = v["positions"].as<std::int32_t>()[row];
  const Values q = read(v["q"].slice(0, row, 1));
  const Values weights = read(v["weights"].slice(0, row, 1));
  const Values cache = read(v["index_cache"]);
  Values scores;
  for (std::int64_t token = 0; token <= position && position < limit; ++token) {
    const std::int64_t slot = slot_of(v, row, token);
    scores.push_back(slot < 0
                         ? -kInfinity
                         : reference::token_score(
                               q, weights, std::span(cache).subspan(slot * kTokenKeySize, kTokenKeySize)));
  }
  return scores;
}

std::vector<Expectation> expected_scores(const Views& v) {
  const std::int64_t limit = v["scores"].shape[1];
  Expectation scores{"scores", values_of(v["scores"]), Values(v["scores"].elements())};
  Expectation lengths{"lengths"};
  for (std::int64_t row = 0; row < v["scores"].shape[0]; ++row) {
    const Values own = scores_of(v, row, limit);
    std::ranges::copy(own, &scores.exact[row * limit]);
    std::ranges::copy(relative_bound(scores_of(v, row, limit, true), 104 * kF32Roundoff),
                      &scores.bound[row * limit]);
    lengths.exact.push_back(static_cast<double>(own.size()));
  }
  return {scores, lengths};
}

Case scores_case(const char* name, const TokenPages& pages, std::int64_t heads, DType dtype, DType weights,
                 std::int64_t limit) {
  Case result = inputs_of(name, pages, heads, dtype, weights, bell());
  result.operands.push_back(state("scores", f32, {pages.rows(), limit}).by_row().spaced(3, 1));
  result.operands.push_back(output("lengths", i32, {pages.rows()}).by_row());
  result.bind = [](const Views& v) {
    return TokenScores{v["q"], v["weights"], v["index_cache"], places_in(v), v["scores"], v["lengths"]};
  };
  result.reference = expected_scores;
  return result;
}

// A high `limit` makes the pieces short.
Case select_case(const char* name, const TokenPages& pages, std::int64_t heads, DType dtype,
                 std::int64_t chosen, std::int64_t limit) {
  Case result = inputs_of(name, pages, heads, dtype, dtype, fill_whole);
  result.operands.push_back(output("tokens", i32, {pages.rows(), chosen}).by_row().spaced(1));
  result.bind = [limit](const Views& v) {
    return TokenSelect{v["q"], v["weights"], v["index_cache"], places_in(v), v["tokens"], limit};
  };
  result.reference = [=](const Views& v) {
    Expectation tokens{"tokens"};
    for (std::int64_t row = 0; row < v["tokens"].shape[0]; ++row)
      std::ranges::copy(reference::top_k(scores_of(v, row, limit), limit, chosen),
                        std::back_inserter(tokens.exact));
    return std::vector{tokens};
  };
  return result;
}

template <class Op>
void swap_weight_and_bias(Op op, Session& session) {
  std::swap(op.weight, op.bias);
  session.run(op);
}

template <class Op>
void drop_eight_heads(Op op, Session& session) {
  for (TensorView* view : {&op.q, &op.weights}) *view = view->slice(1, 0, view->shape[1] - 8);
  session.run(op);
}

// Each head keeps its weight, but joins another chain.
void rotate_heads(TokenScores op, Session& session) {
  for (TensorView* view : {&op.q, &op.weights}) {
    const TensorView turned = session.scratch(view->dtype, view->shape);
    for (std::int64_t head = 0; head < view->shape[1]; ++head)
      session.copy(view->slice(1, head, 1), turned.slice(1, (head + 1) % view->shape[1], 1));
    *view = turned;
  }
  session.run(op);
}

// At the ends of a warp's keys and of a block's. The last is too long for the cases' limit.
TokenPages edges() { return {{1, 32, 33, 0, 128, 129, 250, 301}}; }

TokenPages prompts() {
  TokenPages pages{std::vector(21, 400), true};
  pages.lengths.insert(pages.lengths.end(), 18, 2200);
  return pages;
}

}  // namespace

Spec key_norm_spec() {
  return {
      .op = KeyNorm::kName,
      .cases = {norm_case(bf16, bf16), norm_case(f16, f32)},
      .faults = {{"the weight and the bias swapped", Gate::accuracy, "bf16", swap_weight_and_bias<KeyNorm>}},
      .since = 2};
}

Spec token_key_write_spec() {
  return {
      .op = TokenKeyWrite::kName,
      .cases = {write_case(9, 3, bf16, bf16, false), write_case(8, 8, f16, f32, true),
                write_case(40, 64, bf16, f16, true)},
      .faults = {{"pairs rotated for halves", Gate::accuracy, "m9_h3_bf16", rotate_otherwise<TokenKeyWrite>},
                 {"the weight and the bias swapped", Gate::accuracy, "m9_h3_bf16",
                  swap_weight_and_bias<TokenKeyWrite>}},
      .since = 2};
}

Spec token_scores_spec() {
  return {.op = TokenScores::kName,
          .cases = {scores_case("edges", edges(), 32, bf16, bf16, 300),
                    scores_case("edges", edges(), 64, f16, f32, 300),
                    scores_case("prompts", prompts(), 8, bf16, f16, 2500)},
          .faults = {{"the heads added in another order", Gate::bits, "edges_h32_bf16", rotate_heads},
                     {"eight heads dropped", Gate::accuracy, "edges_h32_bf16", drop_eight_heads<TokenScores>},
                     {"positions baked into the graph", Gate::graphs, "edges_h32_bf16",
                      bake_positions<TokenScores>}},
          .products = Products::sixteen_bit,
          .since = 2};
}

Spec token_select_spec() {
  return {.op = TokenSelect::kName,
          .cases = {select_case("edges", edges(), 16, bf16, 24, 300),
                    select_case("prompts", prompts(), 8, f16, 2048, 1 << 20)},
          .faults = {{"eight heads dropped", Gate::accuracy, "edges_h16_bf16", drop_eight_heads<TokenSelect>},
                     {"positions baked into the graph", Gate::graphs, "edges_h16_bf16",
                      bake_positions<TokenSelect>}},
          .products = Products::sixteen_bit,
          .since = 2};
}

}  // namespace samebits::contract
