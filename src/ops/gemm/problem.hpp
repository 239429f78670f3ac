// What the FP8 and 16-bit GEMMs have in common: out = a b^T over rows of bytes, cut along K into slabs.
#pragma once

#include <cstdint>
#include <optional>

#include "core/matrix.hpp"
#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
class Checker;
}

namespace samebits::gemm {

// One swizzled row of shared memory: four tensor-core steps, and one scale block in FP8.
inline constexpr int kSlabBytes = 128;
inline constexpr std::int64_t kMaxDepth = std::int64_t{1} << 24;

struct Output {
  Matrix matrix;
  const void* bias = nullptr;
  DType bias_dtype = DType::f32;
};

struct Problem {
  Matrix a;
  Matrix b;
  Matrix a_scale;  // FP8 only.
  Matrix b_scale;
  Output out;
  bool constant_weights = false;

  [[nodiscard]] std::int64_t depth_bytes() const {
    return a.columns * static_cast<std::int64_t>(size_of(a.dtype));
  }
  [[nodiscard]] int slabs() const { return static_cast<int>(ceil_div(depth_bytes(), kSlabBytes)); }
};

Problem problem_of(const Fp8Gemm& op);
Problem problem_of(const DenseGemm& op);

// The checks that do not depend on the operands' format.
void check_shapes(Checker& check, const TensorView& a, const TensorView& b, const TensorView& out,
                  const std::optional<TensorView>& bias);

}  // namespace samebits::gemm
