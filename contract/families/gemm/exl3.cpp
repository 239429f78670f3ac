// The planted faults and the baseline of the EXL3 ops.
#include "core/has_cuda.hpp"
#include "families/families.hpp"
#include "families/gemm/exl3_cases.hpp"
#include "families/gemm/exl3_plain.hpp"
#include "ops/gemm/exl3/fused.hpp"
#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/gemm/exl3/swiglu.hpp"

namespace samebits::contract {
namespace {

constexpr const char* kTinyScales = "mcg_b4_m24_n128_k512_tiny";
constexpr const char* kTwoKBlocks = "mcg_b4_m11_n256_k512";
constexpr const char* kThreeKBlocks = "mul1_b4_m11_n256_k768";

template <class Op>
void decode_as_3inst(Op op, Session& session) {
  op.codebook = Exl3Codebook::three_inst;
  session.run(op);
}

void drop_bias(Exl3Linear op, Session& session) {
  op.bias.reset();
  session.run(op);
}

void drop_exponent(Exl3Linear op, Session& session) {
  op.input_exponent = 0;
  session.run(op);
}

void drop_exponent_for_few_rows(Exl3Linear op, Session& session) {
  op.x.shape[0] <= 16 ? drop_exponent(op, session) : session.run(op);
}

void share_input_scales(Exl3Linears op, Session& session) {
  op.layers.back().suh = op.layers.front().suh;
  session.run(op);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): a Routine's op is its own.
void one_by_one(Exl3Linears op, Session& session) {
  for (const Exl3Linear& layer : op.layers) session.run(layer);
}

template <bool Narrows>
void activate_apart(Exl3SwiGlu op, Session& session) {
  const TensorView out = op.gate.out;
  for (Exl3Linear* layer : {&op.gate, &op.up}) {
    layer->out = session.scratch(Narrows ? out.dtype : DType::f32, out.shape);
    session.run(*layer);
  }
  session.run(SwiGlu{.gate = op.gate.out, .up = op.up.out, .out = out, .activation = op.activation});
}

void swap_gate_and_up(Exl3SwiGlu op, Session& session) {
  std::swap(op.gate, op.up);
  session.run(op);
}

template <bool Narrows>
void activate_first(FusedExl3Linear op, Session& session) {
  if (op.up) {
    const TensorView input = session.scratch(Narrows ? op.up->dtype : DType::f32, op.up->shape);
    session.run(SwiGlu{.gate = op.linear.x, .up = *op.up, .out = input, .activation = op.activation});
    op.linear.x = input;
    op.up.reset();
  }
  op.adds ? session.run(op) : session.run(op.linear);
}

void overwrite(FusedExl3Linear op, Session& session) {
  op.adds = false;
  session.run(op);
}

template <KBlockOrder Order>
void by_plain_loop([[maybe_unused]] Exl3Linear op, [[maybe_unused]] Session& session) {
  if constexpr (kHasCuda) {
    constexpr exl3::LaunchPlan kLaunchPlan{exl3::InputLayout::fragments, kPlainWarpRows, false, true};
    const exl3::Problem problem = exl3::problem_of(op);
    const std::span workspace = session.workspace(exl3::workspace_bytes(problem, kLaunchPlan));
    exl3::launch_in_parts(problem, kLaunchPlan, std::bind_front(launch_plain_warps, Order),
                          {.stream = session.stream(), .workspace = workspace});
  }
}

}  // namespace

Spec exl3_decode_spec() {
  return {Exl3Decode::kName,
          exl3_decode_cases(),
          {{"mcg decoded as 3inst", Gate::accuracy, "mcg_b4_n256_k128", decode_as_3inst<Exl3Decode>}}};
}

Spec exl3_linear_spec() {
  Spec spec{Exl3Linear::kName,
            exl3_linear_cases(),
            {{"mcg decoded as 3inst", Gate::accuracy, kTwoKBlocks, decode_as_3inst<Exl3Linear>},
             {"the bias dropped", Gate::accuracy, "mcg_b2_m33_n129_k257", drop_bias},
             {"the input left subnormal", Gate::bits, kTinyScales, drop_exponent},
             {"the input left subnormal for up to 16 rows", Gate::invariance, kTinyScales,
              drop_exponent_for_few_rows},
             {"the next load reads tile i + 2", Gate::bits, kThreeKBlocks,
              by_plain_loop<KBlockOrder::skips_ahead>, true},
             {"the last tile decodes the previous tile's words", Gate::bits, kTwoKBlocks,
              by_plain_loop<KBlockOrder::stale_last>, true}},
            {{"a plain loop, with no load-ahead", "warps_", by_plain_loop<KBlockOrder::right>, true}}};
  spec.products = Products::sixteen_bit;
  return spec;
}

Spec exl3_swiglu_spec() {
  const char* few = "m3_n640_k384";
  return {.op = Exl3SwiGlu::kName,
          .cases = exl3_swiglu_cases(),
          .faults = {{"gate and up swapped", Gate::accuracy, few, swap_gate_and_up},
                     {"results activated without narrowing", Gate::bits, few, activate_apart<false>}},
          .baselines = {{"the layers, then the activation", "", activate_apart<true>}},
          .products = Products::sixteen_bit,
          .since = 2};
}

Spec fused_exl3_linear_spec() {
  const char* few = "mul1_b4_m5_n128_k384";
  return {.op = FusedExl3Linear::kName,
          .cases = fused_exl3_linear_cases(),
          .faults = {{"the output overwritten", Gate::accuracy, few, overwrite},
                     {"an activation that is not narrowed", Gate::bits, few, activate_first<false>}},
          .baselines = {{"the activation, then the layer", "", activate_first<true>}},
          .products = Products::sixteen_bit,
          .since = 2};
}

Spec exl3_linears_spec() {
  Spec spec{Exl3Linears::kName,
            exl3_linears_cases(),
            {{"one transformed input for all layers", Gate::accuracy, "m35_k256_mul1_b4_n128_mul1_b4_n1152",
              share_input_scales}},
            {{"separate calls", "", one_by_one}}};
  spec.products = Products::sixteen_bit;
  return spec;
}

}  // namespace samebits::contract
