// The GEMMs with the residual as their output: out = out + the GEMM's f32 result. With many rows, that spares
// the result its trip through memory to the next norm.
#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

struct AddingFp8Gemm {
  static constexpr std::string_view kName = "adding_fp8_gemm";

  Fp8Gemm gemm;  // Its output is f32, and updated.
};

struct AddingDenseGemm {
  static constexpr std::string_view kName = "adding_dense_gemm";

  DenseGemm gemm;  // Likewise.
};

// They are the GEMM's own.
template <class Op>
std::span<const Variant<Op>> adding_variants();
template <>
std::span<const Variant<AddingFp8Gemm>> adding_variants();
template <>
std::span<const Variant<AddingDenseGemm>> adding_variants();

}  // namespace samebits
