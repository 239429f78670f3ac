#include "models/linear.hpp"

#include <utility>

#include "samebits/dense.hpp"
#include "samebits/exl3_linears.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

Fp8Scratch::Fp8Scratch(Storage& storage, std::int64_t rows, std::int64_t columns)
    : values_(storage.packed(DType::e4m3, {rows * Storage::aligned_columns(DType::e4m3, columns)})),
      scales_(storage.packed(DType::f32, {rows * fp8_blocks(columns)})) {}

TensorView Fp8Scratch::values(const TensorView& x) const {
  const std::int64_t rows = x.shape[0];
  const std::int64_t columns = x.shape[1];
  const std::int64_t stride = Storage::aligned_columns(DType::e4m3, columns);
  return values_.slice(0, 0, rows * stride).reshape({rows, stride}).slice(1, 0, columns);
}

TensorView Fp8Scratch::scales(const TensorView& x) const {
  const Dims shape{x.shape[0], fp8_blocks(x.shape[1])};
  return scales_.slice(0, 0, shape.product()).reshape(shape);
}

void Fp8Scratch::quantize(Executor& execute, const TensorView& x, bool ue8m0) const {
  execute(Fp8Quantize{.x = x, .q = values(x), .scale = scales(x), .ue8m0 = ue8m0});
}

InputForms Linear::reads() const {
  InputForms forms{.ue8m0 = ue8m0};
  for (const auto& projection : projections) {
    const auto* gemm = std::get_if<Projection>(&projection);
    (gemm != nullptr && gemm->scale ? forms.fp8 : forms.plain) = true;
  }
  return forms;
}

std::int64_t Linear::fp8_columns() const {
  for (const auto& projection : projections) {
    const auto* gemm = std::get_if<Projection>(&projection);
    if (gemm != nullptr && gemm->scale) return gemm->weight.shape[1];
  }
  return 0;
}

const TensorView* Linear::plain_matrix() const {
  const auto* gemm = projections.size() == 1 ? std::get_if<Projection>(&projections.front()) : nullptr;
  return gemm != nullptr && !gemm->scale ? &gemm->weight : nullptr;
}

void Linear::apply(Executor& execute, const TensorView& x, const TensorView& out,
                   const Fp8Scratch& scratch) const {
  if (has_fp8()) scratch.quantize(execute, x, ue8m0);
  multiply(execute, x, out, scratch);
}

void Linear::multiply(Executor& execute, const TensorView& x, const TensorView& out,
                      const Fp8Scratch& scratch) const {
  std::int64_t column = 0;
  const auto next_columns = [&](std::int64_t count) {
    return out.slice(1, std::exchange(column, column + count), count);
  };
  Exl3Linears together;
  const auto run_together = [&] {
    if (together.layers.size() == 1) execute(together.layers.front());
    if (together.layers.size() > 1) execute(together);
    together.layers.clear();
  };
  for (const auto& projection : projections) {
    if (const auto* exl3 = std::get_if<Exl3Projection>(&projection)) {
      Exl3Linear& op = together.layers.emplace_back(exl3->op);
      op.x = x;
      op.out = next_columns(exl3->outputs);
      if (together.layers.size() == Exl3Linears::kMaxLayers) run_together();
      continue;
    }
    const auto& [weight, scale, bias] = std::get<Projection>(projection);
    const TensorView part = next_columns(weight.shape[0]);
    if (scale) {
      execute(Fp8Gemm{.a = scratch.values(x),
                      .a_scale = scratch.scales(x),
                      .b = weight,
                      .b_scale = *scale,
                      .out = part,
                      .bias = bias,
                      .constant_weights = true});
    } else {
      execute(DenseGemm{.a = x, .b = weight, .out = part, .bias = bias, .constant_weights = true});
    }
  }
  run_together();
}

}  // namespace samebits
