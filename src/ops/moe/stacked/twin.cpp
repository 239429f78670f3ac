// The CPU backend of Fp8Moe and DenseMoe: the quantizer's and the GEMMs' twins on each expert's rows.
#include <array>
#include <span>

#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/moe/call.hpp"
#include "ops/moe/stacked/op.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"

namespace samebits::moe {
namespace {

// Of a packed f32 tensor.
Tensor narrowed(const TensorView& x, DType dtype) {
  Tensor result(dtype, x.shape);
  parallel_for(x.elements(), rows_per_piece(1), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) store_float(result.view().data, dtype, i, x.as<float>()[i]);
  });
  return result;
}

}  // namespace

void project(const StackedWeights& weights, int expert, bool ue8m0, const TensorView& x,
             const TensorView& out) {
  const TensorView weight = gemm::member_of(weights.weight, expert);
  std::optional<TensorView> bias;
  if (weights.bias) bias = gemm::member_of(*weights.bias, expert);
  if (weights.scale) {
    const Tensor q(DType::e4m3, x.shape);
    const Tensor scale(DType::f32, {x.shape[0], fp8_blocks(x.shape[1])});
    run(Fp8Quantize{x, q, scale, ue8m0});
    run(Fp8Gemm{q, scale, weight, gemm::member_of(*weights.scale, expert), out, bias});
  } else if (x.dtype == weight.dtype) {
    run(DenseGemm{x, weight, out, bias});
  } else {
    run(DenseGemm{narrowed(x, weight.dtype), weight, out, bias});
  }
}

void run_stacked_twin(const StackedLayer& layer, int numerics) {
  const auto linear = [&](int expert, Projection which, const TensorView& x, const TensorView& out) {
    const std::array projections{&layer.gate, &layer.up, &layer.down};
    project(*projections.at(static_cast<std::size_t>(which)), expert, layer.ue8m0, x, out);
    if (which != Projection::down || layer.route_dtype(numerics) == DType::f32) return;
    for (float& value : std::span(out.as<float>(), out.elements()))
      value = narrow<float>(widen(narrow<Bf16>(value)));
  };
  run_twin(call_of(layer.tokens, layer.sizes()), {[&](int) { return layer.sizes().intermediate; }, linear});
}

}  // namespace samebits::moe
