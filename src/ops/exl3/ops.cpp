#include "core/dispatch.hpp"
#include "ops/exl3/checks.hpp"
#include "ops/exl3/kernels.hpp"
#include "ops/exl3/twins.hpp"

namespace samebits {
namespace {

constexpr int kMaxInputExponent = 32;

}  // namespace

template <>
struct OpTraits<Exl3Decode> {
  static Device check(const Exl3Decode& op) {
    Checker check(Exl3Decode::kName);
    const auto [k, n] = exl3::check_trellis(check, op.trellis, op.codebook);
    check.tensor("out", op.out).dtype(DType::f16).shape({k, n}).matrix().apart_from("trellis", op.trellis);
    return check.device();
  }
  static bool is_empty(const Exl3Decode& /*op*/) { return false; }
  static void twin(const Exl3Decode& op) { exl3::decode_twin(op); }
  static auto kernels() { return exl3::decode_variants(); }
};

template <>
struct OpTraits<Exl3Linear> {
  static Device check(const Exl3Linear& op) {
    Checker check(Exl3Linear::kName);
    const auto [k, n] = exl3::check_trellis(check, op.trellis, op.codebook);
    exl3::check_scales(check, "suh", op.suh, k);
    exl3::check_scales(check, "svh", op.svh, n);
    check.require(op.input_exponent >= -kMaxInputExponent && op.input_exponent <= kMaxInputExponent,
                  "input_exponent must be from -{0} to {0}, not {1}", kMaxInputExponent, op.input_exponent);
    exl3::check_activations(check, "x", op.x, k);
    const Argument out = exl3::check_activations(check, "out", op.out, n);
    out.shape(with_last(op.x.shape, op.out.shape[-1]))
        .apart_from("x", op.x)
        .apart_from("trellis", op.trellis)
        .apart_from("suh", op.suh)
        .apart_from("svh", op.svh);
    if (op.bias) {
      check.tensor("bias", *op.bias).dtype(kFloatTypes).shape({n}).packed();
      out.apart_from("bias", *op.bias);
    }
    return check.device();
  }
  static bool is_empty(const Exl3Linear& op) { return op.out.elements() == 0; }
  static void twin(const Exl3Linear& op) { exl3::linear_twin(op); }
  static auto kernels() { return exl3::linear_variants(); }
  // All widths and codebooks share an entry.
  static TuningKey key(const Exl3Linear& op) {
    return {Exl3Linear::kName, leading_rows(op.x), {{{"n", op.svh.shape[0]}, {"k", op.suh.shape[0]}}}};
  }
};

SAMEBITS_DEFINE_OP(Exl3Decode);
SAMEBITS_DEFINE_OP(Exl3Linear);

}  // namespace samebits
