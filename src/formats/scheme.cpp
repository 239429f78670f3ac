#include "formats/scheme.hpp"

#include "ops/moe/mxfp4/op.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace {

// Returns whether its scales are powers of two.
bool take_fp8(Config& scheme) {
  if (!scheme.has("weight_block_size"))
    scheme.refuse_option("weight_block_size", "is missing, and per-tensor FP8 is not supported");
  scheme.require("weight_block_size", {kFp8Block, kFp8Block});
  scheme.allow_only("activation_scheme", "dynamic");
  scheme.allow_only("fmt", "e4m3");
  scheme.drop({"modules_to_not_convert", "modules_to_convert", "ignored_layers"});
  return scheme.one_of("scale_fmt", {"float", "ue8m0"}, "float") == "ue8m0";
}

// DeepSeek and MiMo each have their own words for it, and both call the method fp8.
bool take_mxfp4(Config& config, Config& scheme) {
  scheme.adopt("expert_dtype", config, "expert_dtype");
  scheme.allow_only("mxfp4_block_size", kMxfp4Block);
  const bool is_fp4 = scheme.one_of("expert_dtype", {"fp8", "fp4"}, "fp8") == "fp4";
  return scheme.one_of("store_dtype", {"fp8", "mxfp4"}, "fp8") == "mxfp4" || is_fp4;
}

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

void take_compressed_tensors(Config& scheme) {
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

// A module's markers say which of these it has. Any other codebook would pass for 3inst, which has none.
void take_codebook_name(Config& scheme) { scheme.one_of("codebook", {"3inst", "mcg", "mul1"}, "3inst"); }

void take_exl3(Config& scheme) {
  take_codebook_name(scheme);
  scheme.drop(
      {"version", "*bits", "out_scales", "calibration", "original_quantization_config", "tensor_storage"});
}

// The section that announces EXL3 experts which are stored per rank.
bool take_per_rank(Config& config) {
  if (!config.has("hybrid_tr3_tail")) return false;
  // The rest records how the checkpoint was made. The tensors give the pieces and their widths.
  Config scheme = config.section("hybrid_tr3_tail");
  scheme.require("format", "exl3-trellis");
  take_codebook_name(scheme);
  return true;
}

}  // namespace

Scheme take_scheme(Config& config) {
  const bool per_rank = take_per_rank(config);
  if (!config.has("quantization_config")) return {.exl3 = per_rank};
  Config scheme = config.section("quantization_config");
  // Such a checkpoint may keep the scheme of the model that it was made from. A tensor that is still in that
  // format is refused when it is met.
  const Json method = per_rank ? scheme.one_of("quant_method", {"exl3", "modelopt", "fp8"})
                               : scheme.one_of("quant_method", {"fp8", "compressed-tensors", "exl3"});
  if (method == "modelopt") return {.exl3 = true};
  Scheme result{.exl3 = per_rank || method == "exl3", .fp8_beside_exl3 = per_rank && method == "fp8"};
  if (method == "exl3") {
    take_exl3(scheme);
  } else if (method == "fp8") {
    result.mxfp4 = take_mxfp4(config, scheme);
    result.ue8m0 = take_fp8(scheme);
  } else {
    take_compressed_tensors(scheme);
  }
  scheme.refuse_untaken();
  if (result.ue8m0) config.means("scale_fmt", "ue8m0");
  return result;
}

}  // namespace samebits
