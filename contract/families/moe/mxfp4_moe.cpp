#include <array>
#include <cmath>

#include "families/families.hpp"
#include "families/gemm/gemm_cases.hpp"
#include "families/moe/moe_tokens.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/moe/mxfp4/op.hpp"
#include "reference/cache_formats.hpp"

namespace samebits::contract {
namespace {

using enum DType;

Fill bytes_from(int first, int count) {
  return [=](const TensorView& view, const Draw& draw) {
    for (std::int64_t i = 0; i < view.elements(); ++i)
      view.as<std::uint8_t>()[i] = static_cast<std::uint8_t>(first + random_bits(draw.seed, i) % count);
  };
}

// On the CPU, from weights on any device.
Tensor widened(const Mxfp4Weights& weights, DType dtype) {
  const auto on_host = [](const TensorView& stack) {
    return Tensor::copy_of(stack.reshape({stack.shape[0], stack.shape[1] * stack.shape[2]}), Device::cpu());
  };
  const Tensor codes = on_host(weights.codes);
  const Tensor scales = on_host(weights.scales);
  const reference::Bytes bytes(codes.as<std::uint8_t>(), codes.view().elements());
  Dims shape = weights.codes.shape;
  shape[-1] *= 2;
  Tensor wide(dtype, shape);
  for (std::int64_t i = 0; i < shape.product(); ++i) {
    const int scale = scales.as<std::uint8_t>()[i / kMxfp4Block];
    set_value(wide, i,
              scale == 255 ? NAN : static_cast<float>(std::ldexp(reference::e2m1_at(bytes, i), scale - 127)));
  }
  return wide;
}

Mxfp4Moe bind(const Views& v, const MoeTokens& tokens) {
  return {tokens, {v["gate"], v["gate_scales"]}, {v["up"], v["up_scales"]}, {v["down"], v["down_scales"]}};
}

std::vector<Expectation> expectations(const MoeShape& shape, const Views& v) {
  const Mxfp4Moe op = bind(v, {});
  const std::array weights{widened(op.gate, shape.x), widened(op.up, shape.x), widened(op.down, shape.x)};
  const auto linear = [&](int expert, int projection, const TensorView& x) {
    const std::vector<double> values = values_of(x);
    const Tensor a = from_values(shape.x, x.shape, {values.begin(), values.end()});
    return gemm_expectation({{{"a", a}, {"b", gemm::member_of(weights.at(projection), expert)}}}, false);
  };
  return moe_expectations(shape, v, {[&](const MoeTokens& tokens) { run(bind(v, tokens)); }, linear});
}

Case case_of(const MoeShape& shape, const Fill& scales = bytes_from(118, 6)) {
  Case result{.name = shape.name(),
              .operands = moe_operands(shape),
              .bind = [shape](const Views& v) { return bind(v, bind_tokens(shape, v)); },
              .reference = std::bind_front(expectations, shape),
              .small = shape.tokens < 10};
  for (const std::string name : {"gate", "up", "down"}) {
    const auto [n, k] = name == "down" ? std::pair(shape.hidden, shape.intermediate)
                                       : std::pair(shape.intermediate, shape.hidden);
    result.operands.push_back(input(name, u8, {shape.experts, n, k / 2}, bytes_from(0, 256)).spaced(16));
    result.operands.push_back(
        input(name + "_scales", u8, {shape.experts, n, k / kMxfp4Block}, scales).spaced(1));
  }
  return result;
}

// Each output of the first product has one scale, so its capture shows them all: NaN, overflow and subnormals
// too.
Case every_scale(DType dtype, std::int64_t tokens) {
  Case result =
      case_of({.tokens = tokens, .hidden = 32, .intermediate = 512, .experts = 2, .top = 2, .x = dtype},
              bytes_from(0, 256));
  result.reference = nullptr;
  return result;
}

void widen_into_a_copy(Mxfp4Moe op, Session& session) {
  session.wait();
  const auto copy_of = [&](const Mxfp4Weights& weights) {
    const Tensor wide = widened(weights, op.tokens.x.dtype);
    const TensorView copy = session.scratch(wide.view().dtype, wide.view().shape);
    session.copy(wide, copy);
    session.wait();
    return StackedWeights{copy};
  };
  session.run(DenseMoe{op.tokens, copy_of(op.gate), copy_of(op.up), copy_of(op.down)});
}

void swap_the_scales(Mxfp4Moe op, Session& session) {
  std::swap(op.gate.scales, op.up.scales);
  session.run(op);
}

void bake_in_ids(Mxfp4Moe op, Session& session) {
  op.tokens.ids = session.snapshot(op.tokens.ids);
  session.run(op);
}

}  // namespace

Spec mxfp4_moe_spec() {
  const Case plain = case_of({.tokens = 5,
                              .hidden = 256,
                              .intermediate = 96,
                              .experts = 4,
                              .top = 3,
                              .activation = Activation::Kind::limited_swiglu});
  return {.op = Mxfp4Moe::kName,
          .cases = {plain,
                    case_of({.tokens = 9,
                             .hidden = 96,
                             .intermediate = 160,
                             .experts = 5,
                             .top = 3,
                             .x = f16,
                             .out = bf16,
                             .routes = Routes::awkward,
                             .shared = f32,
                             .unaligned = true,
                             .non_finite = true,
                             .capacity = 4}),
                    // More k-blocks than a ring has stages, and a part of one.
                    case_of({.tokens = 3, .hidden = 1824, .intermediate = 64, .experts = 2, .top = 2}),
                    every_scale(bf16, 2), every_scale(f16, 3),
                    // Experts of several blocks.
                    case_of({.tokens = 150,
                             .hidden = 32,
                             .intermediate = 64,
                             .experts = 3,
                             .top = 2,
                             .routes = Routes::skewed,
                             .captures = false})},
          .faults = {{"the scales of gate and up swapped", Gate::accuracy, plain.name, swap_the_scales},
                     {"ids baked in at capture", Gate::graphs, plain.name, bake_in_ids}},
          .baselines = {{.name = "dense_moe on the widened weights", .routine = widen_into_a_copy}},
          .products = Products::sixteen_bit,
          .since = 2};
}

}  // namespace samebits::contract
