// The ops that end in the activation quantizer.
#include "families/rowwise/fused_quantize.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "families/families.hpp"
#include "families/narrowing.hpp"
#include "families/rowwise/output_gate.hpp"
#include "harness/accuracy.hpp"
#include "reference/activation.hpp"
#include "reference/fp8_quantize.hpp"
#include "reference/norm.hpp"
#include "samebits/fp8.hpp"
#include "samebits/fused.hpp"
#include "samebits/norm.hpp"
#include "samebits/output_gate.hpp"

namespace samebits::contract {

using enum DType;

std::vector<Expectation> quantized(const Expectation& input, DType dtype, std::int64_t width, bool ue8m0) {
  const std::vector<double> error = bound_after_narrowing(input, dtype);
  // Rounding up to a power of two is not continuous, so the scale is bounded by those of the extreme inputs.
  const auto scales_at = [&](double side) {
    std::vector<double> x = input.exact;
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::max(std::abs(x[i]) + side * error[i], 0.0);
    return reference::fp8_quantize(x, width, 1, ue8m0).scale;
  };
  const std::vector<double> low = scales_at(-1);
  const std::vector<double> high = scales_at(1);
  const auto group_of = [&](std::int64_t i) { return i / width * fp8_blocks(width) + i % width / kFp8Block; };
  Expectation scale{"scale", reference::fp8_quantize(input.exact, width, 1, ue8m0).scale};
  for (std::int64_t i = 0; i < std::ssize(error); ++i) {
    if (!std::isfinite(input.exact[i])) scale.exact[group_of(i)] = kNan;
  }
  for (std::size_t i = 0; i < low.size(); ++i)
    scale.bound.push_back(high[i] * (1 + 2 * kF32Roundoff) - low[i]);
  Expectation q{"q"};
  for (std::int64_t i = 0; i < std::ssize(error); ++i) {
    const std::int64_t group = group_of(i);
    q.exact.push_back(input.exact[i] / scale.exact[group]);
    q.bound.push_back((error[i] + std::abs(q.exact[i]) * 2 * scale.bound[group]) / low[group]);
  }
  return {scale, q};
}

std::vector<Operand> with_quantized_outputs(std::vector<Operand> operands, std::int64_t rows,
                                            std::int64_t width) {
  operands.push_back(output("q", e4m3, {rows, width}).by_row().spaced(8));
  operands.push_back(output("scale", f32, {rows, fp8_blocks(width)}).by_row().spaced(1));
  return operands;
}

namespace {

using enum Activation::Kind;

constexpr float kEpsilon = 1e-6F;

// Each op's way to finish with the plain quantizer.
template <class Op>
void quantize(const TensorView& x, const Op& op, Session& session) {
  session.run(Fp8Quantize{x, op.q, op.scale, op.ue8m0});
}

template <class Op>
void ignore_ue8m0(Op op, Session& session) {
  op.ue8m0 = false;
  session.run(op);
}

struct NormShape {
  std::int64_t rows, width;
  DType dtype;
  std::optional<DType> delta;
  bool has_out = false;
  bool ue8m0 = false;
  DType x = f32;
  DType weight = dtype;
};

std::vector<Expectation> norm_expectations(const NormShape& shape, const Views& views) {
  std::vector<double> x = values_of(views["x"]);
  if (shape.delta) std::ranges::transform(x, values_of(views["delta"]), x.begin(), std::plus());
  Expectation out{"out", reference::rms_norm(x, values_of(views["weight"]), shape.width, kEpsilon)};
  out.bound = relative_bound(out.exact, kNormRoundings * kF32Roundoff);
  std::vector<Expectation> all = quantized(out, shape.dtype, shape.width, shape.ue8m0);
  if (shape.has_out) all.push_back(out);
  if (shape.delta) all.push_back({"x", x});
  return all;
}

Case norm_case(const NormShape& shape) {
  const Dims dims{shape.rows, shape.width};
  const Operand x = shape.delta ? state("x", shape.x, dims) : input("x", shape.x, dims);
  std::vector operands{x.with({{shape.width, -kNan}, {4 * shape.width - 1, kInfinity}}).by_row().spaced(8),
                       input("weight", shape.weight, {shape.width})};
  if (shape.delta) operands.push_back(input("delta", *shape.delta, dims).by_row());
  if (shape.has_out) operands.push_back(output("out", shape.dtype, dims).by_row().spaced(16, 8));
  return {.name = fmt::format("m{}_d{}", shape.rows, shape.width),
          .operands = with_quantized_outputs(operands, shape.rows, shape.width),
          .bind =
              [shape](const Views& v) {
                return RmsNormQuantize{v["x"],        v["weight"], v["q"],   v["scale"], v.find("delta"),
                                       v.find("out"), shape.dtype, kEpsilon, shape.ue8m0};
              },
          .reference = [shape](const Views& v) { return norm_expectations(shape, v); },
          .small = shape.rows * shape.width < 20'000};
}

void normalize_then_quantize(RmsNormQuantize op, Session& session) {
  const TensorView normed = op.out ? *op.out : session.scratch(op.normed_dtype, op.x.shape);
  session.run(RmsNorm{op.x, op.weight, normed, op.delta, op.epsilon});
  quantize(normed, op, session);
}

// The usual fusion, which is a little more accurate and has other bits.
void quantize_the_norm_in_f32(RmsNormQuantize op, Session& session) {
  const TensorView normed = session.scratch(f32, op.x.shape);
  session.run(RmsNorm{op.x, op.weight, normed, op.delta, op.epsilon});
  quantize(normed, op, session);
}

void keep_the_residual(RmsNormQuantize op, Session& session) {
  const TensorView sum = session.scratch(f32, op.x.shape);
  session.copy(op.x, sum);
  op.x = sum;
  session.run(op);
}

Case swiglu_case(std::int64_t rows, std::int64_t width, DType dtype, bool ue8m0, std::string_view prefix = "",
                 Activation activation = {}) {
  // The kernels divide in another way where a vector has a very large or very small gate.
  const Operand gate = input("gate", dtype, {rows, width}, bell(3.0F))
                           .with({{0, -0.0F},
                                  {1, 0.0F},
                                  {width, -kNan},
                                  {2 * width, -70.0F},
                                  {3 * width, 1e-30F},
                                  {5 * width - 1, kInfinity}});
  return {.name = fmt::format("{}m{}_i{}", prefix, rows, width),
          .operands = with_quantized_outputs(
              {gate.by_row().spaced(8), input("up", dtype, {rows, width}).by_row()}, rows, width),
          .bind =
              [=](const Views& v) {
                return SwiGluQuantize{v["gate"], v["up"], v["q"], v["scale"], activation, ue8m0};
              },
          .reference =
              [=](const Views& v) {
                const std::vector<double> gates = values_of(v["gate"]);
                const std::vector<double> ups = values_of(v["up"]);
                Expectation activated{"", reference::activate(activation, gates, ups)};
                for (std::size_t i = 0; i < gates.size(); ++i)
                  activated.bound.push_back(reference::activation_bound(activation, gates[i], ups[i]));
                return quantized(activated, dtype, width, ue8m0);
              },
          .small = width < 1024};
}

template <bool Narrow>
void activate_then_quantize(SwiGluQuantize op, Session& session) {
  const TensorView activated = session.scratch(Narrow ? op.gate.dtype : f32, op.gate.shape);
  session.run(SwiGlu{op.gate, op.up, activated, op.activation});
  quantize(activated, op, session);
}

void ignore_the_activation(SwiGluQuantize op, Session& session) {
  op.activation = {};
  session.run(op);
}

Case output_gate_case(const Dims& shape, DType dtype, bool ue8m0) {
  const std::int64_t width = shape[1] * shape[2];
  return {.name = fmt::format("m{}_h{}_d{}", shape[0], shape[1], shape[2]),
          .operands = with_quantized_outputs(output_gate_inputs(shape, dtype), shape[0], width),
          .bind =
              [=](const Views& v) {
                return OutputGateQuantize{v["attended"], gate_half(v), v["q"], v["scale"], ue8m0};
              },
          .reference = [=](const Views& v) { return quantized(gated_output(v), dtype, width, ue8m0); },
          .small = width < 1024};
}

template <bool Narrow>
void gate_then_quantize(OutputGateQuantize op, Session& session) {
  const TensorView gated = session.scratch(Narrow ? op.gate.dtype : f32, op.gate.shape);
  session.run(OutputGate{op.attended, op.gate, gated});
  quantize(gated.reshape(op.q.shape), op, session);
}

}  // namespace

Spec output_gate_quantize_spec() {
  return {OutputGateQuantize::kName,
          {output_gate_case({67, 1, 8}, f16, false), output_gate_case({19, 3, 72}, bf16, true),
           output_gate_case({9, 5, 64}, f16, false), output_gate_case({17, 16, 256}, bf16, false)},
          {{"the gated output quantized from f32", Gate::bits, "m19_h3_d72", gate_then_quantize<false>},
           {"scales not rounded up to powers of two", Gate::accuracy, "m19_h3_d72",
            ignore_ue8m0<OutputGateQuantize>}},
          {{.name = "the gate, then the quantizer", .routine = gate_then_quantize<true>}}};
}

Spec rms_norm_quantize_spec() {
  return {
      RmsNormQuantize::kName,
      {norm_case({67, 1, bf16, f32}), norm_case({21, 72, f16, f16, true, true}),
       norm_case({33, 576, bf16, f32}), norm_case({5, 901, f16, bf16, true}),
       norm_case({9, 1000, bf16, {}, true, false, f16, f32}), norm_case({33, 2048, bf16, f32, true, true}),
       norm_case({5, 2568, f16, {}, true, false, f32, bf16}), norm_case({33, 4096, bf16, f32}),
       norm_case({5, 7168, f16, f32, false, true, f32, f32}), norm_case({5, 8192, bf16, f32}),
       norm_case({5, 16384, bf16, bf16, true})},
      {{"the norm quantized from f32", Gate::bits, "m33_d576", quantize_the_norm_in_f32},
       {"the residual not updated", Gate::accuracy, "m33_d576", keep_the_residual},
       {"scales not rounded up to powers of two", Gate::accuracy, "m21_d72", ignore_ue8m0<RmsNormQuantize>}},
      {{.name = "the norm, then the quantizer", .routine = normalize_then_quantize}}};
}

Spec swiglu_quantize_spec() {
  return {
      SwiGluQuantize::kName,
      {swiglu_case(67, 8, f16, true), swiglu_case(19, 301, bf16, false), swiglu_case(33, 576, bf16, true),
       swiglu_case(5, 4872, f16, false), swiglu_case(17, 12288, bf16, false),
       swiglu_case(9, 2880, bf16, false, "clamped_", {clamped_swiglu}),
       swiglu_case(19, 304, f16, false, "gelu_", {gelu}),
       swiglu_case(19, 304, bf16, false, "gelu_tanh_", {gelu_tanh})},
      {{"the activation quantized from f32", Gate::bits, "m19_i301", activate_then_quantize<false>},
       {"SiLU for GELU", Gate::accuracy, "gelu_m19_i304", ignore_the_activation},
       {"scales not rounded up to powers of two", Gate::accuracy, "m33_i576", ignore_ue8m0<SwiGluQuantize>}},
      {{.name = "the activation, then the quantizer", .routine = activate_then_quantize<true>}}};
}

}  // namespace samebits::contract
