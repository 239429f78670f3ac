#include "ops/gemm/adding/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/gemm/dense/op.hpp"
#include "ops/gemm/fp8/op.hpp"

namespace samebits {

extern template Plan plan(const Fp8Gemm&, const Launch&);
extern template Plan plan(const DenseGemm&, const Launch&);

namespace {

void add_on_cpu(const Fp8Gemm& op) { fp8::gemm_twin(op, true); }
void add_on_cpu(const DenseGemm& op) { dense::gemm_twin(op, true); }

template <class Op>
struct AddingTraits {
  static Device check(const Op& op) {
    Checker check(Op::kName);
    check.tensor("out", op.gemm.out).dtype(DType::f32);
    return plan(op.gemm).device;
  }
  static bool is_empty(const Op& op) { return op.gemm.out.elements() == 0; }
  static void twin(const Op& op) { add_on_cpu(op.gemm); }
  static auto kernels() { return adding_variants<Op>(); }
  static std::string_view choose(const Op& op) { return plan(op.gemm).variant; }
};

}  // namespace

template <>
struct OpTraits<AddingFp8Gemm> : AddingTraits<AddingFp8Gemm> {};
template <>
struct OpTraits<AddingDenseGemm> : AddingTraits<AddingDenseGemm> {};

SAMEBITS_DEFINE_OP(AddingFp8Gemm);
SAMEBITS_DEFINE_OP(AddingDenseGemm);

}  // namespace samebits
