// What the FP8 and 16-bit GEMMs have in common: out = a b^T over rows of bytes, cut along K into k-blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/matrix.hpp"
#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
class Checker;
}

namespace samebits::gemm {

// One swizzled row of shared memory: four tensor-core steps, and one scale block in FP8.
inline constexpr int kKBlockBytes = 128;
inline constexpr std::int64_t kMaxDepth = std::int64_t{1} << 24;

struct Output {
  Matrix matrix;
  const void* bias = nullptr;
  DType bias_dtype = DType::f32;
  bool adds = false;  // The result is added to what the matrix holds, which is f32.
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
  [[nodiscard]] int k_blocks() const { return static_cast<int>(ceil_div(depth_bytes(), kKBlockBytes)); }
};

Problem problem_of(const Fp8Gemm& op);
Problem problem_of(const DenseGemm& op);

// The checks that do not depend on the operands' format.
void check_shapes(Checker& check, const TensorView& a, const TensorView& b, const TensorView& out,
                  const std::optional<TensorView>& bias);

// The copy engine and cp.async need rows that start on 16-byte boundaries. Other operands, such as packed FP8
// with K = 3884, are first copied to the workspace, still in their own format.
std::size_t realignment_bytes(const Problem& problem);

// Queues the copies that are needed, and returns the problem that reads them.
Problem realign(Problem problem, const Launch& launch);

// Matrices of one shape, one for each group or expert, at any even spacing.
struct Stack {
  Matrix first;
  std::int64_t stride_bytes = 0;

  [[nodiscard]] SAMEBITS_HD Matrix operator[](std::int64_t index) const {
    Matrix matrix = first;
    matrix.data += index * stride_bytes;
    return matrix;
  }
};

// Consecutive rows of a grouped GEMM that one member of a stack multiplies.
struct alignas(16) RowBlock {
  int group;
  int first_row;
  int rows;
};

// One index of the first axis, without that axis.
TensorView member_of(const TensorView& stack, std::int64_t index);

// Needs a view that passed check_stack(). The members of one of rank 2 are single rows.
Stack as_stack(const TensorView& view);

// `shape` has at least one member.
void check_stack(Checker& check, std::string_view name, const TensorView& view, const Dims& shape);

// The same for weights, which a GPU reads in place and so needs on 16-byte boundaries.
void check_weight_stack(Checker& check, std::string_view name, const TensorView& view, const Dims& shape);

}  // namespace samebits::gemm
