// Attention's weights rest on a hardware approximation. This op is that alone, so that the contract can hold
// the twins' model of it to a GPU on every fraction.
#pragma once

#include <span>
#include <string_view>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "numerics/hardware_exp2.hpp"

namespace samebits {

struct HardwareExp2 {
  static constexpr std::string_view kName = "hardware_exp2";

  TensorView x;    // [rows, width] f32
  TensorView out;  // [rows, width] bf16 or f16, written
};

SAMEBITS_HD void store_exp2(const Matrix& x, const Matrix& out, std::int64_t row, std::int64_t column) {
  store_float(out.row(row), out.dtype, column, hardware_exp2(x.row<const float>(row)[column]));
}

std::span<const Variant<HardwareExp2>> hardware_exp2_kernels();

}  // namespace samebits
