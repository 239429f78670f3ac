#include "ops/gemm/heads/op.hpp"

#include <array>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {

extern template Plan run(const DenseGemm&, const Launch&);

template <>
struct OpTraits<HeadGemm> {
  static Device check(const HeadGemm& op) {
    constexpr std::int64_t kUnit = 8;
    constexpr std::int64_t kMost = 1 << 15;
    OverlapChecker check(HeadGemm::kName);
    const auto heads = [&](std::string_view name, const TensorView& view) {
      return check_head_rows(check, name, view).rank(3).aligned(16);
    };
    heads("a", op.a).dtype(kHalfTypes);
    heads("b", op.b).dtype(op.a.dtype).shape({op.a.shape[1], op.b.shape[1], op.a.shape[2]});
    heads("out", op.out)
        .dtype(std::array{DType::f32, op.a.dtype})
        .shape(with_last(op.a.shape, op.b.shape[1]));
    check.require(op.b.shape[1] % kUnit == 0 && op.b.shape[2] % kUnit == 0 && op.b.shape[0] <= kMost &&
                      op.b.shape[1] <= kMost,
                  "b has shape {}, but N and K must be multiples of {}, and the heads and N at most {}",
                  to_string(op.b.shape), kUnit, kMost);
    check.read("a", op.a);
    check.read("b", op.b);
    check.written("out", op.out);
    return check.finish();
  }
  static bool is_empty(const HeadGemm& op) { return op.out.elements() == 0; }
  static void twin(const HeadGemm& op) {
    for (std::int64_t head = 0; head < op.b.shape[0]; ++head) {
      const TensorView weights = op.b.slice(0, head, 1).reshape({op.b.shape[1], op.b.shape[2]});
      run(DenseGemm{op.a.slice(1, head, 1), weights, op.out.slice(1, head, 1)});
    }
  }
  static auto kernels() { return head_gemm_variants(); }
  static TuningKey key(const HeadGemm& op) {
    return {HeadGemm::kName,
            op.a.shape[0],
            {{{"heads", op.b.shape[0]}, {"n", op.b.shape[1]}, {"k", op.b.shape[2]}}}};
  }
  static std::string_view choose(const HeadGemm& op) { return choose_head_gemm(op); }
};

SAMEBITS_DEFINE_OP(HeadGemm);

}  // namespace samebits
