#include "ops/exl3/checks.hpp"

#include "ops/exl3/order.hpp"
#include "ops/exl3/trellis.hpp"

namespace samebits::exl3 {
namespace {

constexpr std::int64_t kMaxRowStride = 1 << 29;  // Four rows of tiles span 32 bits of bytes.

}  // namespace

Sizes check_trellis(Checker& check, const TensorView& trellis, Exl3Codebook codebook) {
  const Argument argument = check.tensor("trellis", trellis).dtype(DType::i16).rank(3);
  check.require(codebook <= Exl3Codebook::mul1, "there is no codebook {}", static_cast<int>(codebook));
  const Dims& shape = trellis.shape;
  const auto is_size = [](std::int64_t tiles) {
    return tiles > 0 && tiles <= kMaxSize / kTileSize && tiles * kTileSize % kHadamardSize == 0;
  };
  check.require(is_size(shape[0]) && is_size(shape[1]),
                "trellis has shape {}, but K and N, 16 times its first two sizes, must be multiples of 128 "
                "from 128 to {}",
                to_string(shape), kMaxSize);
  check.require(is_valid_record(shape[2], codebook), "trellis has shape {}, but its last size must be {}",
                to_string(shape), kValidRecords);
  check.require(trellis.strides[2] == 1 && trellis.strides[1] == shape[2],
                "trellis must be contiguous in its last two axes, but shape {} has strides {}",
                to_string(shape), to_string(trellis.strides));
  check.require(trellis.strides[0] < kMaxRowStride, "trellis must have a first stride under {}, not {}",
                kMaxRowStride, trellis.strides[0]);
  if (trellis.device.is_cuda()) argument.aligned(kGpuAlignment);
  return {shape[0] * kTileSize, shape[1] * kTileSize};
}

void check_scales(Checker& check, std::string_view name, const TensorView& scales, std::int64_t size) {
  const Argument argument = check.tensor(name, scales).dtype(DType::f16).shape({size}).packed();
  if (scales.device.is_cuda()) argument.aligned(kGpuAlignment);
}

Argument check_activations(Checker& check, std::string_view name, const TensorView& view,
                           std::int64_t padded) {
  const Argument argument = check.tensor(name, view).dtype(kFloatTypes).matrix();
  check.require(round_up(view.shape[-1], kHadamardSize) == padded,
                "{} must have from {} to {} columns for this trellis, not {}", name,
                padded - kHadamardSize + 1, padded, view.shape[-1]);
  return argument;
}

}  // namespace samebits::exl3
