#include "ops/gemm/dense/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/gemm/problem.hpp"

namespace samebits {

template <>
struct OpTraits<DenseGemm> {
  static Device check(const DenseGemm& op) {
    Checker check(DenseGemm::kName);
    check.tensor("a", op.a).dtype(kHalfTypes);
    check.tensor("b", op.b).dtype(op.a.dtype);
    gemm::check_shapes(check, op.a, op.b, op.out, op.bias);
    return check.device();
  }
  static bool is_empty(const DenseGemm& op) { return op.out.elements() == 0; }
  static void twin(const DenseGemm& op) { dense::gemm_twin(op); }
  static std::span<const Variant<DenseGemm>> kernels() { return dense::gemm_variants(); }
  static TuningKey key(const DenseGemm& op) {
    return {DenseGemm::kName,
            leading_rows(op.a),
            {{{"n", op.b.shape[0]}, {"k", op.b.shape[1]}, {"out_bits", element_bits(op.out)}}}};
  }
  static std::string_view choose(const DenseGemm& op) { return dense::estimate_gemm_variant(op); }
};

SAMEBITS_DEFINE_OP(DenseGemm);

}  // namespace samebits
