// Checks of the EXL3 ops.
#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/exl3/kernels.hpp"
#include "ops/exl3/order.hpp"
#include "ops/exl3/trellis.hpp"
#include "ops/exl3/twins.hpp"

namespace samebits {
namespace {

constexpr int kMaxInputExponent = 32;
constexpr std::int64_t kMaxRowStride = 1 << 29;  // Four rows of tiles span 32 bits of bytes.
constexpr std::size_t kGpuAlignment = 16;

struct Sizes {
  std::int64_t k;
  std::int64_t n;
};

Sizes check_trellis(Checker& check, const TensorView& trellis, Exl3Codebook codebook) {
  const Argument argument = check.tensor("trellis", trellis).dtype(DType::i16).rank(3);
  check.require(codebook <= Exl3Codebook::mul1, "there is no codebook {}", static_cast<int>(codebook));
  const Dims& shape = trellis.shape;
  const auto is_size = [](std::int64_t tiles) {
    return tiles > 0 && tiles <= exl3::kMaxSize / exl3::kTileSize &&
           tiles * exl3::kTileSize % exl3::kHadamardSize == 0;
  };
  check.require(is_size(shape[0]) && is_size(shape[1]),
                "trellis has shape {}, but K and N, 16 times its first two sizes, must be multiples of 128 "
                "from 128 to {}",
                to_string(shape), exl3::kMaxSize);
  check.require(exl3::is_valid_record(shape[2], codebook),
                "trellis has shape {}, but its last size must be {}", to_string(shape), exl3::kValidRecords);
  check.require(trellis.strides[2] == 1 && trellis.strides[1] == shape[2],
                "trellis must be contiguous in its last two axes, but shape {} has strides {}",
                to_string(shape), to_string(trellis.strides));
  check.require(trellis.strides[0] < kMaxRowStride, "trellis must have a first stride under {}, not {}",
                kMaxRowStride, trellis.strides[0]);
  if (trellis.device.is_cuda()) argument.aligned(kGpuAlignment);
  return {shape[0] * exl3::kTileSize, shape[1] * exl3::kTileSize};
}

void check_scales(Checker& check, std::string_view name, const TensorView& scales, std::int64_t size) {
  const Argument argument = check.tensor(name, scales).dtype(DType::f16).shape({size}).packed();
  if (scales.device.is_cuda()) argument.aligned(kGpuAlignment);
}

// Activations may lack the padding of their last block.
Argument check_activations(Checker& check, std::string_view name, const TensorView& view,
                           std::int64_t padded) {
  const Argument argument = check.tensor(name, view).dtype(kFloatTypes).matrix();
  check.require(round_up(view.shape[-1], exl3::kHadamardSize) == padded,
                "{} must have from {} to {} columns for this trellis, not {}", name,
                padded - exl3::kHadamardSize + 1, padded, view.shape[-1]);
  return argument;
}

}  // namespace

template <>
struct OpTraits<Exl3Decode> {
  static Device check(const Exl3Decode& op) {
    Checker check(Exl3Decode::kName);
    const auto [k, n] = check_trellis(check, op.trellis, op.codebook);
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
    const auto [k, n] = check_trellis(check, op.trellis, op.codebook);
    check_scales(check, "suh", op.suh, k);
    check_scales(check, "svh", op.svh, n);
    check.require(op.input_exponent >= -kMaxInputExponent && op.input_exponent <= kMaxInputExponent,
                  "input_exponent must be from -{0} to {0}, not {1}", kMaxInputExponent, op.input_exponent);
    check_activations(check, "x", op.x, k);
    const Argument out = check_activations(check, "out", op.out, n);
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
