// Fp8Moe and DenseMoe, whose experts are stacked in one tensor for each projection, as one layer.
#pragma once

#include <span>

#include "core/variant.hpp"
#include "ops/moe/call.hpp"

namespace samebits::moe {

// The variant whose FC1 gathers and activates.
inline constexpr std::string_view kActivating = "tile_128x128x1_activate";

// The numerics version since which FP8 experts narrow each route's result to bf16.
inline constexpr int kNarrowRoutesSince = 2;

struct StackedLayer {
  const MoeTokens& tokens;
  const StackedWeights& gate;
  const StackedWeights& up;
  const StackedWeights& down;
  bool ue8m0 = false;

  [[nodiscard]] DType format() const { return gate.weight.dtype; }
  [[nodiscard]] DType route_dtype(int numerics) const {
    return format() == DType::e4m3 && numerics >= kNarrowRoutesSince ? DType::bf16 : DType::f32;
  }
  [[nodiscard]] Sizes sizes() const {
    return {.experts = gate.weight.shape[0],
            .hidden = gate.weight.shape[2],
            .intermediate = gate.weight.shape[1]};
  }
};

inline StackedLayer layer_of(const Fp8Moe& op) { return {op.tokens, op.gate, op.up, op.down, op.ue8m0}; }
inline StackedLayer layer_of(const DenseMoe& op) { return {op.tokens, op.gate, op.up, op.down}; }

// One expert's linear layer, on the CPU. See TwinExperts.
void project(const StackedWeights& weights, int expert, bool ue8m0, const TensorView& x,
             const TensorView& out);

// Needs a checked layer with tokens, on the CPU.
void run_stacked_twin(const StackedLayer& layer, int numerics);

// Only in a CUDA build.
template <class Op>
std::span<const Variant<Op>> stacked_variants();

}  // namespace samebits::moe
