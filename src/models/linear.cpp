#include "models/linear.hpp"

#include <algorithm>
#include <utility>

#include "samebits/dense.hpp"
#include "samebits/exl3_linears.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

Fp8Scratch::Fp8Scratch(Storage& storage, std::int64_t rows, std::int64_t columns)
    : values_(storage.packed(DType::e4m3, {rows * Storage::aligned_columns(DType::e4m3, columns)})),
      scales_(storage.packed(DType::f32, {rows * fp8_blocks(columns)})) {}

TensorView Fp8Scratch::values(std::int64_t rows, std::int64_t columns) const {
  const std::int64_t stride = Storage::aligned_columns(DType::e4m3, columns);
  return values_.slice(0, 0, rows * stride).reshape({rows, stride}).slice(1, 0, columns);
}

TensorView Fp8Scratch::scales(std::int64_t rows, std::int64_t columns) const {
  return scales_.slice(0, 0, rows * fp8_blocks(columns)).reshape({rows, fp8_blocks(columns)});
}

bool Linear::has_fp8() const {
  return std::ranges::any_of(projections, [](const auto& each) {
    const auto* gemm = std::get_if<Projection>(&each);
    return gemm != nullptr && gemm->scale.has_value();
  });
}

void Linear::apply(Executor& execute, const TensorView& x, const TensorView& out,
                   const Fp8Scratch& scratch) const {
  const TensorView q = scratch.values(x.shape[0], x.shape[1]);
  const TensorView q_scale = scratch.scales(x.shape[0], x.shape[1]);
  if (has_fp8()) execute(Fp8Quantize{.x = x, .q = q, .scale = q_scale, .ue8m0 = ue8m0});
  std::int64_t column = 0;
  const auto next_columns = [&](std::int64_t count) {
    return out.slice(1, std::exchange(column, column + count), count);
  };
  Exl3Linears together;
  for (const auto& projection : projections) {
    if (const auto* exl3 = std::get_if<Exl3Projection>(&projection)) {
      Exl3Linear& op = together.layers.emplace_back(exl3->op);
      op.x = x;
      op.out = next_columns(exl3->outputs);
      continue;
    }
    const auto& [weight, scale, bias] = std::get<Projection>(projection);
    const TensorView part = next_columns(weight.shape[0]);
    if (scale) {
      execute(Fp8Gemm{.a = q,
                      .a_scale = q_scale,
                      .b = weight,
                      .b_scale = *scale,
                      .out = part,
                      .bias = bias,
                      .constant_weights = true});
    } else {
      execute(DenseGemm{.a = x, .b = weight, .out = part, .bias = bias, .constant_weights = true});
    }
  }
  if (together.layers.size() == 1) execute(together.layers.front());
  if (together.layers.size() > 1) execute(together);
}

}  // namespace samebits
