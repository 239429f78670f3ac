// The checks and dispatch of Fp8Moe and DenseMoe.
#include "ops/moe/stacked/op.hpp"

#include <string>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/has_cuda.hpp"
#include "core/kernel_set.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/moe/stacked/kernels/by_route.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace moe {
namespace {

constexpr std::int64_t kMaxWidth = 1 << 20;

void check_projection(Checker& check, const StackedLayer& layer, const std::string& name,
                      const StackedWeights& weights, const Dims& shape) {
  const std::string weight = name + ".weight";
  check.tensor(weight, weights.weight).dtype(layer.format());
  gemm::check_weight_stack(check, weight, weights.weight, shape);
  check_unwritten(check, layer.tokens, weight, weights.weight);

  const std::string scale = name + ".scale";
  const bool scaled = layer.format() == DType::e4m3;
  check.require(weights.scale.has_value() == scaled, "{} is {}", scale,
                scaled ? "missing" : "only for e4m3 weights");
  if (weights.scale) {
    check.tensor(scale, *weights.scale).dtype(DType::f32);
    gemm::check_stack(check, scale, *weights.scale, {shape[0], fp8_blocks(shape[1]), fp8_blocks(shape[2])});
    check_unwritten(check, layer.tokens, scale, *weights.scale);
  }
  if (weights.bias) {
    const std::string bias = name + ".bias";
    check.tensor(bias, *weights.bias).dtype(kFloatTypes);
    gemm::check_stack(check, bias, *weights.bias, {shape[0], shape[1]});
    check_unwritten(check, layer.tokens, bias, *weights.bias);
  }
}

Device check_layer(std::string_view op, const StackedLayer& layer, std::span<const DType> formats) {
  Checker check(op);
  check.tensor("gate.weight", layer.gate.weight).dtype(formats).rank(3);
  const Sizes sizes = layer.sizes();
  const auto& [experts, hidden, intermediate, pieces] = sizes;
  check.require(std::min(hidden, intermediate) >= 1 && std::max(hidden, intermediate) <= kMaxWidth,
                "H and I must be from 1 to {}, not {} and {}", kMaxWidth, hidden, intermediate);
  check_tokens(check, layer.tokens, sizes);
  if (layer.format() != DType::e4m3) check.tensor("x", layer.tokens.x).dtype(layer.format());
  check_projection(check, layer, "gate", layer.gate, {experts, intermediate, hidden});
  check_projection(check, layer, "up", layer.up, {experts, intermediate, hidden});
  check_projection(check, layer, "down", layer.down, {experts, hidden, intermediate});
  return check.device();
}

template <class Op>
struct StackedTraits {
  static bool is_empty(const Op& op) { return op.tokens.out.elements() == 0; }
  static void twin(const Op& op, int numerics) { run_stacked_twin(layer_of(op), numerics); }
  static std::span<const Variant<Op>> kernels() { return stacked_variants<Op>(); }
  static TuningKey key(const Op& op) { return key_of(Op::kName, op.tokens, layer_of(op).sizes()); }
  static std::string_view choose(const Op& op) {
    const Sizes sizes = layer_of(op).sizes();
    const Call call = call_of(op.tokens, sizes);
    if constexpr (kHasCuda) {
      if (call.tokens() == 1 && !is_portable(op.tokens.out.device) && fits_by_route(layer_of(op)))
        return kByRoute;
    }
    // In the sweeps it wins or ties from 64 routes to an expert. Past 256, deep products do better in tall
    // tiles.
    const int rows = call.routes() / call.experts();
    if (!is_portable(op.tokens.out.device) && !call.captures_fc1() && rows >= 64 &&
        (rows <= 256 || sizes.hidden <= 4096))
      return kActivating;
    const std::int64_t narrower = std::min(2 * sizes.intermediate, sizes.hidden);  // Of the two products.
    return grouped::schedule_for({call.routes(), narrower, call.experts()}, op.tokens.out.device);
  }
};

}  // namespace
}  // namespace moe

template <>
struct OpTraits<Fp8Moe> : moe::StackedTraits<Fp8Moe> {
  static Device check(const Fp8Moe& op) {
    return moe::check_layer(Fp8Moe::kName, moe::layer_of(op), std::array{DType::e4m3});
  }
};

template <>
struct OpTraits<DenseMoe> : moe::StackedTraits<DenseMoe> {
  static Device check(const DenseMoe& op) {
    return moe::check_layer(DenseMoe::kName, moe::layer_of(op), kHalfTypes);
  }
};

SAMEBITS_DEFINE_OP(Fp8Moe);
SAMEBITS_DEFINE_OP(DenseMoe);

}  // namespace samebits
