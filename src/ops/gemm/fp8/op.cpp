#include "ops/gemm/fp8/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/gemm/problem.hpp"

namespace samebits {

template <>
struct OpTraits<Fp8Gemm> {
  static Device check(const Fp8Gemm& op) {
    Checker check(Fp8Gemm::kName);
    check.tensor("a", op.a).dtype(DType::e4m3);
    check.tensor("b", op.b).dtype(DType::e4m3);
    gemm::check_shapes(check, op.a, op.b, op.out, op.bias);
    const std::int64_t blocks = fp8_blocks(op.b.shape[1]);
    check.tensor("a_scale", op.a_scale).dtype(DType::f32).shape(with_last(op.a.shape, blocks)).matrix();
    check.tensor("b_scale", op.b_scale).dtype(DType::f32).shape({fp8_blocks(op.b.shape[0]), blocks}).matrix();
    check.tensor("out", op.out).apart_from("a_scale", op.a_scale).apart_from("b_scale", op.b_scale);
    return check.device();
  }
  static bool is_empty(const Fp8Gemm& op) { return op.out.elements() == 0; }
  static void twin(const Fp8Gemm& op) { fp8::gemm_twin(op); }
  static std::span<const Variant<Fp8Gemm>> kernels() { return fp8::gemm_variants(); }
  static TuningKey key(const Fp8Gemm& op) {
    return {Fp8Gemm::kName,
            leading_rows(op.a),
            {{{"n", op.b.shape[0]}, {"k", op.b.shape[1]}, {"out_bits", element_bits(op.out)}}}};
  }
  static std::string_view choose(const Fp8Gemm& op) { return fp8::estimate_gemm_variant(op); }
};

SAMEBITS_DEFINE_OP(Fp8Gemm);

}  // namespace samebits
