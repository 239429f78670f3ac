// Checks and twins of the activation and weight quantizers.
#include "ops/rowwise/quantize/op.hpp"

#include <algorithm>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/overlap_checker.hpp"
#include "core/parallel.hpp"
#include "ops/rowwise/quantize/order.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

// Quantizes rows [first, end) x columns [column, column + count), and returns their one scale.
template <class T>
SAMEBITS_CPU_CLONES float quantize_block(const Matrix& x, const Matrix& q, std::int64_t first,
                                         std::int64_t end, std::int64_t column, std::int64_t count,
                                         bool ue8m0) {
  std::uint32_t largest = 0;
  for (std::int64_t row = first; row < end; ++row) {
    const T* values = x.row<T>(row) + column;
    for (std::int64_t i = 0; i < count; ++i) largest = std::max(largest, magnitude_bits(widen(values[i])));
  }
  const float scale = fp8_scale(largest, ue8m0);
  for (std::int64_t row = first; row < end; ++row) {
    const T* values = x.row<T>(row) + column;
    E4m3* bytes = q.row<E4m3>(row) + column;
    for (std::int64_t i = 0; i < count; ++i) bytes[i] = narrow<E4m3>(widen(values[i]) / scale);
  }
  return scale;
}

void quantize_twin(const Matrix& x, const Matrix& q, const Matrix& scale, std::int64_t block_rows,
                   bool ue8m0) {
  const auto quantize = with_float_type(x.dtype, []<class T>(T) { return &quantize_block<T>; });
  const auto quantize_blocks = [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t block = first; block < end; ++block) {
      const std::int64_t row = block / scale.columns * block_rows;
      const std::int64_t column = block % scale.columns * kFp8Block;
      scale.row<float>(row / block_rows)[column / kFp8Block] =
          quantize(x, q, row, std::min(row + block_rows, x.rows), column,
                   std::min(kFp8Block, x.columns - column), ue8m0);
    }
  };
  parallel_for(scale.rows * scale.columns, rows_per_piece(block_rows * kFp8Block), quantize_blocks);
}

void check_scale_count(const Checker& check, const TensorView& scale) {
  check.require(scale.elements() <= kMaxExtent, "scale has shape {}, past the limit of {} scales",
                to_string(scale.shape), kMaxExtent);
}

void check_outputs(Checker& check, std::string_view x_name, const TensorView& x, const TensorView& q,
                   const TensorView& scale, const Dims& scale_shape) {
  check.tensor("q", q).dtype(DType::e4m3).shape(x.shape).matrix().apart_from(x_name, x);
  check.tensor("scale", scale)
      .dtype(DType::f32)
      .shape(scale_shape)
      .matrix()
      .apart_from(x_name, x)
      .apart_from("q", q);
  check_scale_count(check, scale);
}

}  // namespace

void check_quantized(OverlapChecker& check, const TensorView& q, const TensorView& scale, const Dims& shape) {
  check.written("q", q).dtype(DType::e4m3).shape(shape).matrix();
  check.written("scale", scale).dtype(DType::f32).shape(with_last(shape, fp8_blocks(shape[-1]))).matrix();
  check_scale_count(check, scale);
}

template <>
struct OpTraits<Fp8Quantize> {
  static Device check(const Fp8Quantize& op) {
    Checker check(Fp8Quantize::kName);
    check.tensor("x", op.x).dtype(kFloatTypes).matrix();
    check_outputs(check, "x", op.x, op.q, op.scale, with_last(op.x.shape, fp8_blocks(op.x.shape[-1])));
    return check.device();
  }
  static bool is_empty(const Fp8Quantize& op) { return op.x.elements() == 0; }
  static void twin(const Fp8Quantize& op) {
    quantize_twin(as_matrix(op.x), as_matrix(op.q), as_matrix(op.scale), 1, op.ue8m0);
  }
  static auto kernels() { return fp8_quantize_kernels(); }
  static TuningKey key(const Fp8Quantize& op) {
    return {
        Fp8Quantize::kName, leading_rows(op.x), {{{"k", op.x.shape[-1]}, {"x_bits", element_bits(op.x)}}}};
  }
};

template <>
struct OpTraits<Fp8QuantizeWeight> {
  static Device check(const Fp8QuantizeWeight& op) {
    Checker check(Fp8QuantizeWeight::kName);
    check.tensor("weight", op.weight).dtype(kFloatTypes).rank(2).matrix();
    check_outputs(check, "weight", op.weight, op.q, op.scale,
                  {fp8_blocks(op.weight.shape[0]), fp8_blocks(op.weight.shape[1])});
    return check.device();
  }
  static bool is_empty(const Fp8QuantizeWeight& op) { return op.weight.elements() == 0; }
  static void twin(const Fp8QuantizeWeight& op) {
    quantize_twin(as_matrix(op.weight), as_matrix(op.q), as_matrix(op.scale), kFp8Block, op.ue8m0);
  }
  static auto kernels() { return fp8_quantize_weight_kernels(); }
};

SAMEBITS_DEFINE_OP(Fp8Quantize);
SAMEBITS_DEFINE_OP(Fp8QuantizeWeight);

}  // namespace samebits
