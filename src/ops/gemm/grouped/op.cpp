// The checks and twins of the public grouped GEMMs.
#include "ops/gemm/grouped/op.hpp"

#include <algorithm>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/gemm/fp8/op.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"

namespace samebits {
namespace {

using gemm::member_of;

// All but the array that describes the groups, which must only be apart from the output.
template <class Op>
void check_operands(Checker& check, const Op& op, int rank) {
  const Argument a = check.tensor("a", op.a).dtype(DType::e4m3).rank(rank).matrix();
  check.tensor("b", op.b).dtype(DType::e4m3).rank(3);
  const std::int64_t groups = op.b.shape[0];
  const std::int64_t columns = op.b.shape[1];
  const std::int64_t depth = op.a.shape[-1];
  check.require(groups >= 1 && groups <= kMaxExtent, "b must have 1 to {} groups, not {}", kMaxExtent,
                groups);
  check.require(op.b.shape[2] == depth, "a has K = {}, but b has K = {}", depth, op.b.shape[2]);
  check.require(depth >= 1 && depth <= gemm::kMaxDepth, "K must be from 1 to {}, not {}", gemm::kMaxDepth,
                depth);
  if (op.a.device.is_cuda()) a.aligned(16);
  gemm::check_weight_stack(check, "b", op.b, op.b.shape);
  check.tensor("a_scale", op.a_scale)
      .dtype(DType::f32)
      .shape(with_last(op.a.shape, fp8_blocks(depth)))
      .matrix();
  check.tensor("b_scale", op.b_scale).dtype(DType::f32);
  gemm::check_stack(check, "b_scale", op.b_scale, {groups, fp8_blocks(columns), fp8_blocks(depth)});
  check.tensor("out", op.out)
      .dtype(kFloatTypes)
      .shape(with_last(op.a.shape, columns))
      .matrix()
      .apart_from("a", op.a)
      .apart_from("a_scale", op.a_scale)
      .apart_from("b", op.b)
      .apart_from("b_scale", op.b_scale);
  // Tiles are numbered in 32 bits, and at worst each has one row.
  check.require(leading_rows(op.a) * ceil_div(columns, grouped::kShortTile.columns) <= kMaxExtent,
                "out has shape {}, past the limit of {} runs of 64 columns", to_string(op.out.shape),
                kMaxExtent);
}

void check_description(Checker& check, std::string_view name, const TensorView& view, std::int64_t length,
                       const TensorView& out) {
  check.tensor(name, view).dtype(DType::i32).shape({length}).packed().apart_from("out", out);
}

// The dense twin, on some rows of matrices `a`, `a_scale` and `out`.
template <class Op>
void multiply_rows(const Op& op, std::int64_t group, std::int64_t first, std::int64_t count) {
  const auto rows = [&](const TensorView& view) {
    return (view.rank() == 3 ? member_of(view, group) : view).slice(0, first, count);
  };
  fp8::gemm_twin(
      {rows(op.a), rows(op.a_scale), member_of(op.b, group), member_of(op.b_scale, group), rows(op.out)});
}

template <class Op>
TuningKey key_of(const Op& op, std::int64_t rows) {
  return {Op::kName,
          rows,
          {{{"n", op.b.shape[1]},
            {"k", op.b.shape[2]},
            {"groups", op.b.shape[0]},
            {"out_bits", element_bits(op.out)}}}};
}

std::int64_t expected_rows(const Fp8MaskedGemm& op) {
  return op.expected_rows > 0 ? std::min(op.expected_rows, op.a.shape[1]) : op.a.shape[1];
}

}  // namespace

template <>
struct OpTraits<Fp8GroupedGemm> {
  static Device check(const Fp8GroupedGemm& op) {
    Checker check(Fp8GroupedGemm::kName);
    check_operands(check, op, 2);
    check_description(check, "group_ids", op.group_ids, op.a.shape[0], op.out);
    return check.device();
  }
  static bool is_empty(const Fp8GroupedGemm& op) { return op.out.elements() == 0; }
  static void twin(const Fp8GroupedGemm& op) {
    const std::span ids(op.group_ids.as<const std::int32_t>(), op.group_ids.elements());
    for (auto first = ids.begin(); first != ids.end();) {
      const auto end = std::find_if(first, ids.end(), [&](std::int32_t id) { return id != *first; });
      if (*first >= 0 && *first < op.b.shape[0]) multiply_rows(op, *first, first - ids.begin(), end - first);
      first = end;
    }
  }
  static auto kernels() { return grouped::contiguous_variants(); }
  static TuningKey key(const Fp8GroupedGemm& op) { return key_of(op, op.a.shape[0]); }
  static std::string_view choose(const Fp8GroupedGemm& op) {
    return grouped::schedule_for({op.a.shape[0], op.b.shape[1], op.b.shape[0]}, op.out.device);
  }
};

template <>
struct OpTraits<Fp8MaskedGemm> {
  static Device check(const Fp8MaskedGemm& op) {
    Checker check(Fp8MaskedGemm::kName);
    check_operands(check, op, 3);
    check.require(op.a.shape[0] == op.b.shape[0], "a has {} groups, but b has {}", op.a.shape[0],
                  op.b.shape[0]);
    check_description(check, "counts", op.counts, op.b.shape[0], op.out);
    check.require(op.expected_rows >= 0, "expected_rows must not be negative, but is {}", op.expected_rows);
    return check.device();
  }
  static bool is_empty(const Fp8MaskedGemm& op) { return op.out.elements() == 0; }
  static void twin(const Fp8MaskedGemm& op) {
    for (std::int64_t group = 0; group < op.b.shape[0]; ++group) {
      const std::int64_t count = std::min<std::int64_t>(op.counts.as<std::int32_t>()[group], op.a.shape[1]);
      if (count > 0) multiply_rows(op, group, 0, count);
    }
  }
  static auto kernels() { return grouped::masked_variants(); }
  static TuningKey key(const Fp8MaskedGemm& op) { return key_of(op, expected_rows(op)); }
  static std::string_view choose(const Fp8MaskedGemm& op) {
    return grouped::schedule_for({expected_rows(op) * op.b.shape[0], op.b.shape[1], op.b.shape[0]},
                                 op.out.device);
  }
};

SAMEBITS_DEFINE_OP(Fp8GroupedGemm);
SAMEBITS_DEFINE_OP(Fp8MaskedGemm);

}  // namespace samebits
