// FusedAttention, on cases of paged attention.
#include <fmt/core.h>

#include <algorithm>

#include "families/attention/attention_batch.hpp"
#include "families/attention/fp8_cache.hpp"
#include "families/attention/rope.hpp"
#include "families/families.hpp"
#include "families/narrowing.hpp"
#include "families/rowwise/fused_quantize.hpp"
#include "ops/attention/paged/fused.hpp"
#include "reference/output_gate.hpp"
#include "samebits/fp8.hpp"
#include "samebits/fused.hpp"
#include "samebits/output_gate.hpp"

namespace samebits::contract {
namespace {

struct Steps {
  bool gates = false;
  bool quantizes = false;
  bool ue8m0 = false;
};

std::vector<Expectation> expectations(const Expectation& attended, const Steps& steps, const Views& v) {
  const TensorView heads = v["out"];
  Expectation last = attended;
  if (steps.gates) {
    last.exact = reference::output_gate(attended.exact, values_of(v["gate"]));
    last.bound = bound_after_narrowing(attended, heads.dtype);  // The gate is at most one.
  }
  if (!steps.quantizes) return {last};
  std::vector<Expectation> all = quantized(last, heads.dtype, heads.shape[1] * heads.shape[2], steps.ue8m0);
  all.push_back(attended);
  return all;
}

// Here "q" is the quantizer's, so the queries have another name.
Views with_queries(Views v) {
  std::erase_if(v.entries, [](const auto& entry) { return entry.first == "q"; });
  v.entries.emplace_back("q", v["queries"]);
  return v;
}

Case case_of(const std::vector<Case>& cases, const std::string& name, Steps steps, bool small = false) {
  const Case attention = *std::ranges::find(cases, name, &Case::name);
  Case result{.name = fmt::format("{}{}{}", steps.gates ? "gated_" : "", steps.quantizes ? "fp8_" : "", name),
              .operands = attention.operands,
              .small = small};
  Operand& queries = *std::ranges::find(result.operands, "q", &Operand::name);
  queries.name = "queries";
  const DType dtype = std::ranges::find(result.operands, "out", &Operand::name)->dtype = queries.dtype;
  const Dims shape = queries.shape;
  if (steps.gates) result.operands.push_back(input("gate", dtype, shape, bell(3.0F)).by_row().spaced(8));
  if (steps.quantizes)
    result.operands = with_quantized_outputs(result.operands, shape[0], shape[1] * shape[2]);
  result.bind = [=](const Views& v) {
    return FusedAttention{attention.bind(with_queries(v)).as<PagedAttention>(),
                          v.find("gate"),
                          v.find("q"),
                          v.find("scale"),
                          steps.ue8m0,
                          true};
  };
  if (attention.reference) {
    result.reference = [=](const Views& v) {
      return expectations(attention.reference(with_queries(v)).at(0), steps, v);
    };
  }
  return result;
}

// The cache's content depends on every row, so these cases are never cut into windows.
Case new_tokens_case(const std::string& name, const std::vector<Request>& requests, DType dtype,
                     const Dims& heads, const RopeConfig& rope, std::optional<DType> norms, Steps steps) {
  constexpr int kPageSize = 16;
  const PagedBatch batch(requests, kPageSize);
  const Dims q{batch.rows(), heads[0], heads[2]};
  const Dims k{batch.rows(), heads[1], heads[2]};
  const Dims cache{batch.pages(), kPageSize, heads[1], heads[2]};
  Case result{.name = "new_tokens_" + name, .operands = batch.descriptions(), .small = requests.size() < 10};
  for (Operand& table : result.operands) {
    table.describe = [whole = table.describe, rows = batch.rows()](int draw, Window) {
      return whole(draw, {0, rows});
    };
  }
  result.operands.insert(result.operands.end(),
                         {input("queries", dtype, q).spaced(8), input("k", dtype, k).spaced(16),
                          input("v", dtype, k), rope_table(rope), state("k_cache", dtype, cache),
                          state("v_cache", dtype, cache), output("out", dtype, q)});
  if (norms)
    result.operands.insert(result.operands.end(),
                           {input("q_norm", *norms, {heads[2]}), input("k_norm", *norms, {heads[2]})});
  if (steps.gates) result.operands.push_back(input("gate", dtype, q));
  if (steps.quantizes) result.operands = with_quantized_outputs(result.operands, q[0], q[1] * q[2]);
  for (Operand& operand : result.operands) operand.batch_axis.reset();
  const int longest = std::ranges::max(requests, {}, &Request::length).length;
  result.bind = [longest](const Views& v) {
    return FusedAttention{
        .attention = {v["queries"], v["k_cache"], v["v_cache"], v["qo_indptr"], v["kv_indptr"],
                      v["kv_indices"], v["kv_last_page_len"], v["out"], longest},
        .gate = v.find("gate"),
        .q = v.find("q"),
        .scale = v.find("scale"),
        .constant_past = true,
        .new_tokens = NewTokens{v["k"], v["v"], v["table"], v.find("q_norm"), v.find("k_norm")}};
  };
  return result;
}

// With positions and slots that the host works out.
void cache_apart(FusedAttention& op, const NewTokens& tokens, Session& session) {
  PagedAttention& attention = op.attention;
  session.wait();
  const auto on_host = [](const TensorView& table) {
    return values_of(Tensor::copy_of(table, Device::cpu()));
  };
  const std::vector<double> first_rows = on_host(attention.qo_indptr);
  const std::vector<double> first_pages = on_host(attention.kv_indptr);
  const std::vector<double> pages = on_host(attention.kv_indices);
  const std::vector<double> last_lengths = on_host(attention.kv_last_page_len);
  const std::int64_t rows = attention.q.shape[0];
  const std::int64_t size = attention.k_cache.shape[1];
  std::vector<std::int32_t> places(2 * rows, -1);
  for (std::size_t i = 0; i < last_lengths.size(); ++i) {
    auto position = static_cast<std::int64_t>(
        (first_pages[i + 1] - first_pages[i] - 1) * static_cast<double>(size) + last_lengths[i]);
    for (auto row = static_cast<std::int64_t>(first_rows[i + 1]);
         row-- > static_cast<std::int64_t>(first_rows[i]);) {
      places[row] = static_cast<std::int32_t>(--position);
      const auto page =
          static_cast<std::int64_t>(pages[static_cast<std::int64_t>(first_pages[i]) + position / size]);
      places[rows + row] = static_cast<std::int32_t>(page * size + position % size);
    }
  }
  const TensorView both = session.scratch(DType::i32, {2 * rows});
  const TensorView queries = session.scratch(attention.q.dtype, attention.q.shape);
  session.copy(TensorView::packed(places.data(), DType::i32, {2 * rows}), both);
  const Dims flat{rows, queries.elements() / rows};
  session.copy(std::exchange(attention.q, queries).reshape(flat), queries.reshape(flat));
  session.run(RopeCacheWrite{queries, tokens.k, tokens.v, both.slice(0, 0, rows), tokens.table,
                             both.slice(0, rows, rows), attention.k_cache, attention.v_cache, tokens.q_norm,
                             tokens.k_norm, tokens.epsilon});
  session.wait();
}

template <bool Narrow>
void run_apart(FusedAttention op, Session& session) {
  if (op.new_tokens) cache_apart(op, *op.new_tokens, session);
  session.run(op.attention);
  TensorView heads = op.attention.out;
  if (op.gate) {
    if (op.q) heads = session.scratch(Narrow ? heads.dtype : DType::f32, heads.shape);
    session.run(OutputGate{op.attention.out, *op.gate, heads});
  }
  if (op.q && op.scale) session.run(Fp8Quantize{heads.reshape(op.q->shape), *op.q, *op.scale, op.ue8m0});
}

void swap_the_norms(FusedAttention op, Session& session) {
  if (op.new_tokens) std::swap(op.new_tokens->q_norm, op.new_tokens->k_norm);
  session.run(op);
}

void drop_the_gate(FusedAttention op, Session& session) {
  op.gate.reset();
  session.run(op);
}

}  // namespace

Spec fused_attention_spec() {
  const std::vector<Case> cases = spec_named(PagedAttention::kName).cases;
  const Case both = case_of(cases, "chunk_h4_kv1_d256_bf16", {true, true}, true);
  const Case gated = case_of(cases, "chunk_h6_kv2_d64_f16", {.gates = true});
  // New tokens at either end of a tile and of a segment, across both, in several bundles, and past the table.
  const std::vector<Request> edges{{1, 1}, {1, 64}, {1, 65}, {1, 129}, {3, 130}, {0, 20}, {9, 258}, {1, 700}};
  std::vector<Request> many(40);
  for (int i = 0; i < std::ssize(many); ++i) many[i] = {1, 30 + 11 * i};
  const Case normed = new_tokens_case("h8_kv2_d128", edges, DType::bf16, {8, 2, 128}, {1024, 128, 1e6},
                                      DType::bf16, {.quantizes = true});
  Spec spec = as_attention(
      {FusedAttention::kName,
       {normed,
        new_tokens_case("h9_kv3_d64", edges, DType::f16, {9, 3, 64}, {600, 64}, {}, {.quantizes = true}),
        new_tokens_case("h16_kv2_d256", edges, DType::bf16, {16, 2, 256}, {1024, 64, 1e7}, DType::f32,
                        {true, true}),
        new_tokens_case("h32_kv8_d128", many, DType::f16, {32, 8, 128}, {512, 32}, DType::f16, {}), both,
        gated, case_of(cases, "edges_h4_kv1_d128_bf16", {.quantizes = true, .ue8m0 = true}, true),
        case_of(cases, "mixed_h9_kv3_d64_bf16", {.quantizes = true}),
        case_of(cases, "non_finite_h2_kv2_d128_f16", {true, true}),
        case_of(cases, "edges_h4_kv1_d128_bf16_fp8_cache", {.quantizes = true}),
        case_of(cases, "many_h3_kv1_d128_bf16", {}),
        case_of(cases, "decode_h32_kv8_d128_bf16", {.quantizes = true})},
       {{"the gated output quantized from f32", Gate::bits, both.name, run_apart<false>},
        {"the norms' weights swapped", Gate::bits, normed.name, swap_the_norms},
        {"the gate dropped", Gate::accuracy, gated.name, drop_the_gate}},
       {{.name = "each step on its own", .routine = run_apart<true>}}});
  add_fp8_cache_cases(spec, {"new_tokens_h8_kv2_d128", "new_tokens_h9_kv3_d64", "new_tokens_h16_kv2_d256"});
  return spec;
}

}  // namespace samebits::contract
