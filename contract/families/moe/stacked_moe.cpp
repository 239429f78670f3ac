// The cases and planted faults of Fp8Moe and DenseMoe.
#include <array>
#include <cmath>
#include <utility>

#include "families/families.hpp"
#include "families/gemm/gemm_cases.hpp"
#include "families/moe/moe_tokens.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/moe/stacked/op.hpp"
#include "samebits/fp8.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using enum Activation::Kind;

struct Shape {
  MoeShape layer;  // For 16-bit experts, an x of f32 stands for f16.
  std::optional<DType> bias;
  bool fused = false;  // Gate and up are the halves of one tensor.
  bool ue8m0 = false;
  bool small = false;
};

constexpr Shape kPlain{.layer = {5, 256, 128, 4, 4}, .fused = true, .small = true};
constexpr Shape kAwkward{.layer = {.tokens = 9,
                                   .hidden = 203,
                                   .intermediate = 77,
                                   .experts = 5,
                                   .top = 3,
                                   .x = f32,
                                   .out = bf16,
                                   .routes = Routes::awkward,
                                   .activation = clamped_swiglu,
                                   .shared = f16,
                                   .shared_gate = true,
                                   .unaligned = true,
                                   .capacity = 4},
                         .bias = bf16,
                         .ue8m0 = true,
                         .small = true};

constexpr std::array kShapes{
    kPlain,
    kAwkward,
    Shape{{1, 1, 1, 1, 1}},
    Shape{{.tokens = 4,
           .hidden = 136,
           .intermediate = 40,
           .experts = 3,
           .top = 2,
           .x = f16,
           .non_finite = true}},
    // A decode step with several chunks of scales, and the limits on experts and slots.
    Shape{.layer = {1, 1152, 384, 6, 4, bf16, bf16, Routes::uniform, swiglu, bf16}, .fused = true},
    Shape{{40, 16, 24, kMaxExperts, kMaxExpertsPerToken, f16, f16, Routes::awkward, gelu_tanh}, f32},
    // A few tokens with skipped routes, and slots for several warpgroups.
    Shape{.layer = {.tokens = 3,
                    .hidden = 136,
                    .intermediate = 200,
                    .experts = 264,
                    .top = 10,
                    .routes = Routes::awkward,
                    .activation = gelu,
                    .shared = f32,
                    .shared_gate = true,
                    .unaligned = true},
          .bias = f16,
          .ue8m0 = true},
    // Added to the output, by route and in lanes.
    Shape{{.tokens = 2, .hidden = 256, .intermediate = 128, .experts = 3, .top = 2, .adds = true}},
    Shape{{.tokens = 131,
           .hidden = 256,
           .intermediate = 128,
           .experts = 3,
           .top = 2,
           .adds = true,
           .captures = false}},
    // Rows that take several blocks of threads.
    Shape{{3, 2312, 16, 2, 2, f32}},
    Shape{{3, 16, 2312, 2, 1}},
    // Blocks of one to four bands, and experts of several blocks, in each format.
    Shape{{350, 272, 136, 5, 2, bf16, f32, Routes::skewed, gelu}, f16},
    Shape{{.tokens = 500,
           .hidden = 144,
           .intermediate = 136,
           .experts = 3,
           .top = 2,
           .x = f16,
           .routes = Routes::skewed,
           .captures = false,
           .capacity = 310}},
    // Without captures, FC1 can activate: over several chunks of scales, and on ragged sizes.
    Shape{.layer = {.tokens = 150,
                    .hidden = 1152,
                    .intermediate = 256,
                    .experts = 3,
                    .top = 2,
                    .routes = Routes::skewed,
                    .captures = false,
                    .non_finite = true},
          .fused = true},
    Shape{.layer = {.tokens = 21,
                    .hidden = 203,
                    .intermediate = 141,
                    .experts = 5,
                    .top = 3,
                    .routes = Routes::awkward,
                    .activation = clamped_swiglu,
                    .captures = false,
                    .unaligned = true},
          .bias = bf16,
          .ue8m0 = true,
          .small = true},
    // Routes that several blocks pack, and that are added in lanes.
    Shape{{.tokens = 701,
           .hidden = 256,
           .intermediate = 16,
           .experts = 5,
           .top = 3,
           .routes = Routes::awkward,
           .shared = bf16,
           .shared_gate = true,
           .captures = false}},
};

constexpr std::array kProjections{"gate", "up", "down"};

// Rows are padded to 16 bytes, with values that must not be read.
void add_projection(std::vector<Operand>& operands, const std::string& name, const Shape& shape, DType format,
                    std::int64_t n, std::int64_t k) {
  const std::int64_t experts = shape.layer.experts;
  const float deviation = 1 / std::sqrt(static_cast<float>(k));
  operands.push_back(
      input(name, format, {experts, n, round_up(k, 16)}, bell(format == e4m3 ? 32 : deviation)));
  if (format == e4m3)
    operands.push_back(input(name + "_scale", f32, {experts, fp8_blocks(n), fp8_blocks(k)},
                             bell(deviation / 128, deviation / 32))
                           .spaced(1));
  if (shape.bias) operands.push_back(input(name + "_bias", *shape.bias, {experts, n}).spaced(1));
}

StackedWeights bind_projection(const Shape& shape, const Views& v, int projection) {
  const bool is_half = shape.fused && projection < 2;
  const std::string name = is_half ? "gate_up" : kProjections.at(projection);
  const auto part = [&](const std::string& operand) {
    std::optional<TensorView> view = v.find(operand);
    if (view && is_half) view = view->slice(1, projection * view->shape[1] / 2, view->shape[1] / 2);
    return view;
  };
  return {part(name)->slice(2, 0, projection < 2 ? shape.layer.hidden : shape.layer.intermediate),
          part(name + "_scale"), part(name + "_bias")};
}

template <class Op>
Op bind_op(const Shape& shape, const Views& v, const MoeTokens& tokens) {
  Op op{tokens, bind_projection(shape, v, 0), bind_projection(shape, v, 1), bind_projection(shape, v, 2)};
  if constexpr (std::is_same_v<Op, Fp8Moe>) op.ue8m0 = shape.ue8m0;
  return op;
}

// The GEMM's own reference, on x as the quantizer's twin or a narrowing leaves it.
Expectation linear_of(const StackedWeights& weights, int expert, bool ue8m0, const TensorView& x) {
  const Tensor weight = Tensor::copy_of(gemm::member_of(weights.weight, expert), Device::cpu());
  const Tensor a(weight.view().dtype, x.shape);
  const Tensor a_scale(f32, {x.shape[0], fp8_blocks(x.shape[1])});
  Views operands{{{"a", a}, {"b", weight}}};
  if (weights.bias) operands.entries.emplace_back("bias", gemm::member_of(*weights.bias, expert));
  if (weights.scale) {
    run(Fp8Quantize{x, a, a_scale, ue8m0});
    operands.entries.emplace_back("a_scale", a_scale);
    operands.entries.emplace_back("b_scale", gemm::member_of(*weights.scale, expert));
  } else {
    const std::vector<double> values = values_of(x);
    for (std::int64_t i = 0; i < x.elements(); ++i) set_value(a, i, static_cast<float>(values[i]));
  }
  return gemm_expectation(operands, false);
}

template <class Op>
Case case_of(Shape shape) {
  constexpr bool kFp8 = std::is_same_v<Op, Fp8Moe>;
  constexpr std::int64_t kMaxReferenceProducts = 10'000'000;
  MoeShape& layer = shape.layer;
  if (!kFp8 && layer.x == f32) layer.x = f16;
  const DType format = kFp8 ? e4m3 : layer.x;
  Case result{.name = layer.name(), .operands = moe_operands(layer), .small = shape.small};
  if (shape.fused) {
    add_projection(result.operands, "gate_up", shape, format, 2 * layer.intermediate, layer.hidden);
  } else {
    for (const char* name : {"gate", "up"})
      add_projection(result.operands, name, shape, format, layer.intermediate, layer.hidden);
  }
  add_projection(result.operands, "down", shape, format, layer.hidden, layer.intermediate);
  result.bind = [shape](const Views& v) { return bind_op<Op>(shape, v, bind_tokens(shape.layer, v)); };
  if (3 * layer.tokens * layer.top * layer.hidden * layer.intermediate > kMaxReferenceProducts) return result;
  result.reference = [shape](const Views& v) {
    const auto run_twin = [&](const MoeTokens& tokens) { run(bind_op<Op>(shape, v, tokens)); };
    const auto linear = [&](int expert, int projection, const TensorView& x) {
      Expectation rows = linear_of(bind_projection(shape, v, projection), expert, shape.ue8m0, x);
      for (std::size_t i = 0; i < rows.exact.size() && kFp8 && projection == 2; ++i)
        rows.bound[i] += 0x1p-8 * (std::abs(rows.exact[i]) + rows.bound[i]);  // A route is narrowed to bf16.
      return rows;
    };
    return moe_expectations(shape.layer, v, {run_twin, linear});
  };
  return result;
}

template <class Op>
void swap_gate_and_up(Op op, Session& session) {
  std::swap(op.gate, op.up);
  session.run(op);
}

template <class Op>
void add_bias_of_first_expert(Op op, Session& session) {
  op.down.bias->strides[0] = 0;
  session.run(op);
}

template <class Op>
void bake_in_ids(Op op, Session& session) {
  op.tokens.ids = session.snapshot(op.tokens.ids);
  session.run(op);
}

void ignore_ue8m0(Fp8Moe op, Session& session) {
  op.ue8m0 = false;
  session.run(op);
}

template <class Op>
Spec spec_of() {
  const std::string plain = kPlain.layer.name();
  const std::string awkward = kAwkward.layer.name();
  Spec spec{.op = Op::kName,
            .faults = {{"routes added by atomics", Gate::bits, plain, add_routes_by_atomics<Op>, true},
                       {"gate and up swapped", Gate::accuracy, plain, swap_gate_and_up<Op>},
                       {"the first expert's bias for every expert", Gate::accuracy, awkward,
                        add_bias_of_first_expert<Op>},
                       {"the shared expert's gate dropped", Gate::accuracy, awkward, drop_shared_gate<Op>},
                       {"ids baked in at capture", Gate::graphs, plain, bake_in_ids<Op>}}};
  for (const Shape& shape : kShapes) spec.cases.push_back(case_of<Op>(shape));
  return spec;
}

}  // namespace

Spec fp8_moe_spec() {
  Spec spec = spec_of<Fp8Moe>();
  spec.faults.push_back(
      {"scales not rounded to powers of two", Gate::accuracy, kAwkward.layer.name(), ignore_ue8m0});
  spec.products = Products::fp8;
  spec.since = moe::kNarrowRoutesSince;
  spec.had_earlier_order = true;
  spec.earlier_cases = without_references(spec.cases);
  return spec;
}

Spec dense_moe_spec() {
  Spec spec = spec_of<DenseMoe>();
  spec.products = Products::sixteen_bit;
  return spec;
}

}  // namespace samebits::contract
