#include "checkpoint/exl3_layout.hpp"

#include <array>

#include "checkpoint/config.hpp"
#include "checkpoint/convert.hpp"
#include "core/check.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/gemm/exl3/trellis.hpp"

namespace samebits {
namespace {

// A marker holds its codebook's multiplier. Early converters could choose another, which no kernel has.
bool take_marker(Checkpoint& checkpoint, const std::string& name, std::uint32_t multiplier) {
  if (!checkpoint.holds(name)) return false;
  const std::uint32_t value = *checkpoint.take(name, {}, std::array{DType::i32}).as<std::uint32_t>();
  if (value != multiplier) refuse("tensor {} holds {:#x}, but must hold {:#x}", name, value, multiplier);
  return true;
}

Exl3Codebook take_codebook(Checkpoint& checkpoint, const std::string& module) {
  const bool mcg = take_marker(checkpoint, module + ".mcg", exl3::kMcgMultiplier);
  const bool mul1 = take_marker(checkpoint, module + ".mul1", exl3::kMul1Multiplier);
  if (mcg && mul1) refuse("tensors {0}.mcg and {0}.mul1 name two codebooks for one module", module);
  if (mul1) return Exl3Codebook::mul1;
  return mcg ? Exl3Codebook::mcg : Exl3Codebook::three_inst;
}

TensorView take_trellis(Checkpoint& checkpoint, const std::string& name, std::int64_t k, std::int64_t n,
                        Exl3Codebook codebook) {
  const Dims shape = checkpoint.shape_of(name);
  if (shape.rank() != 3 || !exl3::is_valid_record(shape[2], codebook)) {
    refuse("tensor {} has shape {}, but must have three sizes, the last {}", name, to_string(shape),
           exl3::kValidRecords);
  }
  return checkpoint.take_unaligned(name, {k / exl3::kTileSize, n / exl3::kTileSize, shape[2]},
                                   std::array{DType::i16});
}

// `signs` names the packed signs of older checkpoints, which count only where the scales are absent.
Tensor take_scales(Checkpoint& checkpoint, const std::string& signs, std::int64_t size) {
  const std::string scales = signs + "h";
  if (checkpoint.holds(signs) && !checkpoint.holds(scales)) {
    return exl3_unpack_signs(checkpoint.take(signs, {size / 16}, std::array{DType::i16}));
  }
  checkpoint.take_if_present(signs);
  return Tensor::copy_of(checkpoint.take_unaligned(scales, {size}, std::array{DType::f16}), Device::cpu());
}

// The markers say which of these a module has. Any other codebook would pass for 3inst, which has none.
void take_codebook_name(Config& scheme) { scheme.one_of("codebook", {"3inst", "mcg", "mul1"}, "3inst"); }

}  // namespace

void take_exl3_scheme(Config& scheme) {
  take_codebook_name(scheme);
  scheme.drop(
      {"version", "*bits", "out_scales", "calibration", "original_quantization_config", "tensor_storage"});
}

bool take_per_rank_scheme(Config& config) {
  if (!config.has("hybrid_tr3_tail")) return false;
  // The rest records how the checkpoint was made. The tensors give the pieces and their widths.
  Config scheme = config.section("hybrid_tr3_tail");
  scheme.require("format", "exl3-trellis");
  take_codebook_name(scheme);
  return true;
}

std::int64_t exl3_padded(std::int64_t size) { return round_up(size, exl3::kHadamardSize); }

bool holds_exl3(const Checkpoint& checkpoint, const std::string& module) {
  for (const char* suffix : {".slice.0.trellis", ".slice.0.weight"}) {
    if (!checkpoint.holds(module + suffix)) continue;
    refuse("tensor {}{} is a piece of a sliced MLP, which is not supported", module, suffix);
  }
  return checkpoint.holds(module + ".trellis");
}

StoredExl3 take_exl3(Checkpoint& checkpoint, const std::string& module, std::int64_t inputs,
                     std::int64_t outputs, bool has_bias) {
  const std::int64_t k = exl3_padded(inputs);
  const std::int64_t n = exl3_padded(outputs);
  const Exl3Codebook codebook = take_codebook(checkpoint, module);
  StoredExl3 stored{.trellis = take_trellis(checkpoint, module + ".trellis", k, n, codebook),
                    .codebook = codebook,
                    .suh = take_scales(checkpoint, module + ".su", k),
                    .svh = take_scales(checkpoint, module + ".sv", n)};
  if (has_bias) {
    const TensorView bias = checkpoint.take(module + ".bias", {n}, kFloatTypes);
    stored.bias = rounded_copy(bias, bias.dtype == DType::f32 ? DType::f16 : bias.dtype);
  }
  checkpoint.take_if_present(module + ".scale");  // No part of the format's arithmetic.
  return stored;
}

}  // namespace samebits
