#include "checkpoint/fp8_layout.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "checkpoint/config.hpp"
#include "core/refuse.hpp"
#include "numerics/formats.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace {

// Under every name, `_inv` included, the scale multiplies.
constexpr std::array kScaleSuffixes{".weight_scale_inv", ".scale", ".weight_scale"};
constexpr std::array kScaleTypes{DType::f32, DType::bf16, DType::f16, DType::e8m0};

Config take_e4m3_arguments(Config& group, const std::string& key, const char* strategy, bool dynamic) {
  if (!group.has(key)) group.refuse_option(key, "is missing: weights and activations must both be FP8");
  Config arguments = group.section(key);
  arguments.require("type", "float");
  arguments.require("num_bits", 8);
  arguments.require("strategy", strategy);
  arguments.allow_only("symmetric", true);
  arguments.one_of("dynamic", {dynamic}, false);
  arguments.drop({"observer", "observer_kwargs", "scale_dtype", "zp_dtype"});
  return arguments;
}

Tensor take_scales(Checkpoint& checkpoint, const std::string& name, const TensorView& weight) {
  if (weight.dtype != DType::e4m3) refuse("tensor {} is a scale, but the weight beside it is not e4m3", name);
  return widen_fp8_scales(name, checkpoint.take_unaligned(name, fp8_scale_shape(weight.shape), kScaleTypes));
}

}  // namespace

Fp8Scheme take_fp8_scheme(Config& scheme) {
  if (!scheme.has("weight_block_size")) {
    scheme.refuse_option("weight_block_size", "is missing, and per-tensor FP8 is not supported");
  }
  scheme.require("weight_block_size", {kFp8Block, kFp8Block});
  scheme.allow_only("activation_scheme", "dynamic");
  scheme.allow_only("fmt", "e4m3");
  // These lists are often wrong. The stored dtypes say which modules are quantized.
  scheme.drop({"modules_to_not_convert", "modules_to_convert", "ignored_layers"});
  return {.ue8m0 = scheme.one_of("scale_fmt", {"float", "ue8m0"}, "float") == "ue8m0"};
}

void take_compressed_tensors_scheme(Config& scheme) {
  if (!scheme.has("config_groups")) scheme.refuse_option("config_groups", "is missing");
  Config groups = scheme.section("config_groups");
  for (const std::string& name : groups.keys()) {
    Config group = groups.section(name);
    Config weights = take_e4m3_arguments(group, "weights", "block", false);
    weights.require("block_structure", {kFp8Block, kFp8Block});
    weights.refuse_untaken();
    Config activations = take_e4m3_arguments(group, "input_activations", "group", true);
    activations.require("group_size", kFp8Block);
    activations.refuse_untaken();
    group.allow_only("format", "float-quantized");
    group.drop({"targets"});
    group.refuse_untaken();
  }
  scheme.allow_only("format", "float-quantized");
  scheme.allow_only("quantization_status", "compressed");
  scheme.drop({"ignore", "version", "global_compression_ratio"});
}

Dims fp8_scale_shape(Dims weight_shape) {
  for (const int axis : {-2, -1}) weight_shape[axis] = fp8_blocks(weight_shape[axis]);
  return weight_shape;
}

std::vector<std::string> fp8_scale_names(const std::string& weight) {
  constexpr std::string_view kWeight = ".weight";
  if (!weight.ends_with(kWeight)) return {weight + "_scale_inv"};
  std::vector<std::string> names(kScaleSuffixes.size(), weight.substr(0, weight.size() - kWeight.size()));
  for (std::size_t i = 0; i < names.size(); ++i) names[i] += kScaleSuffixes[i];
  return names;
}

Tensor widen_fp8_scales(const std::string& name, const TensorView& stored) {
  if (std::ranges::find(kScaleTypes, stored.dtype) == kScaleTypes.end()) {
    refuse("tensor {} is {}, but must be f32 or bf16 or f16 or e8m0", name, to_string(stored.dtype));
  }
  const Tensor aligned = Tensor::copy_of(stored, Device::cpu());
  Tensor scales(DType::f32, stored.shape);
  for (std::int64_t i = 0; i < stored.elements(); ++i) {
    scales.as<float>()[i] = stored.dtype == DType::e8m0 ? widen(aligned.as<E8m0>()[i])
                                                        : load_float(aligned.view().data, stored.dtype, i);
  }
  return scales;
}

std::optional<Tensor> take_fp8_scales(Checkpoint& checkpoint, const std::string& module,
                                      const TensorView& weight) {
  for (const std::string& name : fp8_scale_names(module + ".weight")) {
    if (checkpoint.holds(name)) return take_scales(checkpoint, name, weight);
  }
  if (weight.dtype != DType::e4m3) return std::nullopt;
  refuse("tensor {}.weight is e4m3, but has no weight_scale_inv, scale or weight_scale beside it", module);
}

std::optional<Tensor> take_fused_fp8_scales(Checkpoint& checkpoint, const std::string& name,
                                            const TensorView& weight) {
  const std::string scales = fp8_scale_names(name).front();
  if (checkpoint.holds(scales)) return take_scales(checkpoint, scales, weight);
  if (weight.dtype != DType::e4m3) return std::nullopt;
  refuse("tensor {} is e4m3, but has no {} beside it", name, scales);
}

}  // namespace samebits
