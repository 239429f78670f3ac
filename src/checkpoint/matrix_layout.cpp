#include "checkpoint/matrix_layout.hpp"

#include <array>
#include <vector>

#include "checkpoint/exl3_layout.hpp"
#include "checkpoint/fp8_layout.hpp"
#include "core/check.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

// A module that the converter left plain. It writes those in f16, whatever the model's dtype, and they may be
// padded.
StoredMatrix take_beside_exl3(Checkpoint& checkpoint, const std::string& module, const Dims& shape,
                              DType dtype, bool has_bias) {
  const std::string name = module + ".weight";
  const Dims padded{exl3_padded(shape[0]), exl3_padded(shape[1])};
  const Dims stored_shape = checkpoint.shape_of(name) == padded ? padded : shape;
  const auto dtypes = dtype == DType::bf16 ? std::vector{DType::bf16, DType::f16} : std::vector{DType::f16};
  const TensorView weight = checkpoint.take_unaligned(name, stored_shape, dtypes);
  StoredMatrix stored{.weight = weight.slice(0, 0, shape[0]).slice(1, 0, shape[1])};
  if (has_bias) {
    stored.bias = checkpoint.take(module + ".bias", {stored_shape[0]}, kFloatTypes).slice(0, 0, shape[0]);
  }
  return stored;
}

}  // namespace

bool MatrixLayout::is_exl3(const Checkpoint& checkpoint, const std::string& module) const {
  if (!holds_exl3(checkpoint, module)) return false;
  if (!exl3) refuse("tensor {}.trellis is EXL3, but config.json's quant_method is not exl3", module);
  return true;
}

StoredMatrix MatrixLayout::take(Checkpoint& checkpoint, const std::string& module, const Dims& shape,
                                bool has_bias) const {
  if (exl3) return take_beside_exl3(checkpoint, module, shape, dtype, has_bias);
  StoredMatrix stored{
      .weight = checkpoint.take_unaligned(module + ".weight", shape, std::array{dtype, DType::e4m3})};
  stored.scale = take_fp8_scales(checkpoint, module, stored.weight);
  if (has_bias) stored.bias = checkpoint.take(module + ".bias", {shape[0]}, kFloatTypes);
  return stored;
}

}  // namespace samebits
