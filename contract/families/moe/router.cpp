#include "reference/router.hpp"

#include <fmt/core.h>

#include "families/add.hpp"
#include "families/families.hpp"
#include "samebits/router.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using enum Scoring;

constexpr std::int64_t kRowKinds = 13;
constexpr std::int64_t kVocabulary = 50;

struct Kind {
  std::string_view name;
  DType dtype;
  std::int64_t experts;
  reference::Router router;
  bool biased = false;
  bool hashed = false;
  std::int64_t rows = 70;
};

// `x` is a random value. Crowded rows differ only in bits that a biased score would round away.
float hard_logit(std::int64_t row, std::int64_t expert, std::int64_t experts, float x, bool crowded) {
  const bool is_last = expert == experts - 1;
  switch (row % kRowKinds) {
    case 1:
      return std::round(x);
    case 2:
      return x < 1 ? -1 : (expert % 3 == 0 ? 0.0F : -0.0F);
    case 3:
      return 0.75F;
    case 4:
      return is_last ? -kNan : x;
    case 5:
      return expert == experts / 2 ? kInfinity : x;
    case 6:
      return -kInfinity;
    case 7:
      return is_last || expert == 1 ? x : -kInfinity;
    case 8:
      return crowded ? 1 + x * 0x1p-16F : x;
    case 9:
      return static_cast<float>(expert) / 256;
    case 10:
      return x - 12;
    default:
      return x;
  }
}

Fill hard_logits(bool crowded) {
  return [=](const TensorView& logits, const Draw& draw) {
    const std::int64_t experts = logits.shape[1];
    const Tensor random = random_tensor(f32, logits.shape, draw.seed, 1.5F);
    for (std::int64_t i = 0; i < logits.elements(); ++i)
      set_value(logits, i,
                hard_logit(i / experts + draw.number, i % experts, experts, random.as<float>()[i], crowded));
  };
}

// Of few values, so that biased scores tie too.
void fill_bias(const TensorView& bias, const Draw& draw) {
  for (std::int64_t i = 0; i < bias.elements(); ++i)
    bias.as<float>()[i] = static_cast<float>(random_bits(draw.seed, i) % 8) * 0.0137F - 0.8F;
}

void fill_padding(const TensorView& padding, const Draw& draw) {
  for (std::int64_t i = 0; i < padding.elements(); ++i)
    padding.as<std::uint8_t>()[i] = (i + draw.number) % 7 == 5 ? 1 + i % 255 : 0;
}

// From -1 to `count`, so the two ends are out of range.
Fill indices_around(std::int64_t count) {
  return integers([=](std::int64_t i, const Draw& draw) {
    return static_cast<std::int32_t>(i < 2 ? i * (count + 1) : random_bits(draw.seed, i) % (count + 2)) - 1;
  });
}

Route bind(const reference::Router& router, const Views& v) {
  Route op{v["logits"],    v["weights"],       v["ids"],
           router.scoring, router.renormalize, static_cast<float>(router.scale),
           v.find("bias"), router.groups,      router.top_groups};
  if (v.find("table")) op.hash = {v["table"], v["token_ids"]};
  op.padding = v["padding"];
  return op;
}

std::vector<Expectation> expectations(reference::Router router, const Views& v) {
  if (v.find("bias")) router.bias = values_of(v["bias"]);
  Expectation ids{"ids"};
  Expectation weights{"weights"};
  for (std::int64_t row = 0; row < v["logits"].shape[0]; ++row) {
    const std::vector<double> logits = values_of(v["logits"].slice(0, row, 1));
    const std::int32_t token = v.find("table") ? v["token_ids"].as<std::int32_t>()[row] : 0;
    reference::Routes routes{std::vector(router.chosen, -1), std::vector(router.chosen, 0.0)};
    if (v["padding"].as<std::uint8_t>()[row] == 0 && token >= 0 && token < kVocabulary) {
      std::vector<int> hashed;
      for (const double id :
           v.find("table") ? values_of(v["table"].slice(0, token, 1)) : std::vector<double>{})
        hashed.push_back(id < static_cast<double>(logits.size()) ? static_cast<int>(id) : -1);
      routes = reference::route(router, logits, hashed);
    }
    ids.exact.insert(ids.exact.end(), routes.ids.begin(), routes.ids.end());
    for (const double weight : routes.weights) {
      weights.exact.push_back(weight);
      weights.bound.push_back(weight * reference::route_bound(router, logits, routes));
    }
  }
  return {ids, weights};
}

Case case_of(const Kind& kind) {
  const reference::Router& router = kind.router;
  const Dims routes{kind.rows, router.chosen};
  Case result{
      .name = fmt::format("{}_{}_e{}_top{}", kind.name, to_string(kind.dtype), kind.experts, router.chosen),
      .operands = {input("logits", kind.dtype, {kind.rows, kind.experts}, hard_logits(!kind.biased))
                       .by_row()
                       .spaced(8),
                   input("padding", u8, {kind.rows}, fill_padding).by_row(),
                   output("weights", f32, routes).by_row().spaced(1),
                   output("ids", i32, routes).by_row().spaced(3, 1)},
      .bind = [=](const Views& v) { return bind(router, v); },
      .reference = [=](const Views& v) { return expectations(router, v); },
      .small = kind.rows < 100};
  if (kind.biased) result.operands.push_back(input("bias", f32, {kind.experts}, fill_bias));
  if (kind.hashed) {
    result.operands.push_back(
        input("table", i32, {kVocabulary, router.chosen}, indices_around(kind.experts)).spaced(1));
    result.operands.push_back(input("token_ids", i32, {kind.rows}, indices_around(kVocabulary)).by_row());
  }
  return result;
}

// A bias that grows with the index, and is far less than the gap between two bf16 logits' scores.
void break_ties_upward(Route op, Session& session) {
  const Tensor ramp(f32, {op.logits.shape[1]});
  for (std::int64_t e = 0; e < op.logits.shape[1]; ++e)
    ramp.as<float>()[e] = static_cast<float>(e) * 0x1p-26F;
  op.bias = session.scratch(f32, ramp.view().shape);
  session.copy(ramp, *op.bias);
  session.run(op);
}

void narrow_the_logits(Route op, Session& session) {
  const TensorView zeros = session.scratch(f32, op.logits.shape);
  const TensorView narrowed = session.scratch(bf16, op.logits.shape);
  fill_bytes(zeros, 0, session.stream());
  add(op.logits, zeros, narrowed, session);
  op.logits = narrowed;
  session.run(op);
}

void open_every_group(Route op, Session& session) {
  op.top_groups = op.groups;
  session.run(op);
}

void ignore_the_bias(Route op, Session& session) {
  op.bias.reset();
  session.run(op);
}

void route_padding_rows(Route op, Session& session) {
  op.padding.reset();
  session.run(op);
}

}  // namespace

Spec route_spec() {
  Spec spec{
      .op = Route::kName,
      .faults = {
          {"ties to the higher index", Gate::bits, "softmax_bf16_e256_top8", break_ties_upward},
          {"f32 logits ordered as bf16", Gate::accuracy, "softmax_f32_e128_top8", narrow_the_logits},
          {"every group open", Gate::accuracy, "grouped_biased_sigmoid_f32_e256_top8", open_every_group},
          {"the bias ignored", Gate::accuracy, "biased_sigmoid_f32_e384_top8", ignore_the_bias},
          {"padding rows routed", Gate::bits, "softmax_bf16_e256_top8", route_padding_rows}}};
  const std::vector<Kind> kinds{
      {"softmax", bf16, 256, {8}},
      {.name = "softmax", .dtype = bf16, .experts = 512, .router = {10}, .rows = 1100},
      {"softmax", bf16, 1024, {16}},
      {"softmax", f16, 8, {8}},
      {"softmax", f16, 264, {2}},
      {"softmax", f16, 520, {7}},
      {"softmax", f32, 128, {8}},
      {"softmax", f32, 512, {10}},
      {"softmax", f32, 1000, {16, softmax, true, 1.5}},
      {"softmax", f32, 1, {1}},
      {"whole_softmax", bf16, 60, {4, softmax, false}},
      {"whole_softmax", f32, 1024, {16, softmax, false}},
      {"grouped_softmax", f32, 160, {6, softmax, false, 16, 8, 3}},
      {"grouped_softmax", f16, 513, {16, softmax, true, 1, 3, 1}},
      {"grouped_softmax", bf16, 32, {5, softmax, true, 1, 32, 5}},
      {"biased_softmax", f32, 301, {6}, true},
      {"sigmoid", bf16, 16, {1, sigmoid, false}},
      {"grouped_biased_sigmoid", f32, 256, {8, sigmoid, true, 2.5, 8, 4}, true},
      {"biased_sigmoid", f32, 384, {8, sigmoid, true, 2.827F}, true},
      {"biased_sigmoid", bf16, 896, {16, sigmoid, false}, true},
      {"biased_sqrt_softplus", bf16, 256, {6, sqrt_softplus, true, 1.5}, true},
      {"hashed_sqrt_softplus", bf16, 256, {6, sqrt_softplus, true, 1.5}, false, true}};
  for (const Kind& kind : kinds) spec.cases.push_back(case_of(kind));
  return spec;
}

}  // namespace samebits::contract
