#include "checkpoint/quantization.hpp"

#include "checkpoint/config.hpp"
#include "checkpoint/exl3_layout.hpp"

namespace samebits {

Quantization take_quantization(Config& config) {
  const bool per_rank = take_per_rank_scheme(config);
  if (!config.has("quantization_config")) return {.exl3 = per_rank};
  Config scheme = config.section("quantization_config");
  // Such a checkpoint may keep the scheme of the model that it was made from. A tensor that is still in that
  // format is refused when it is met.
  const Json method = per_rank ? scheme.one_of("quant_method", {"exl3", "modelopt"})
                               : scheme.one_of("quant_method", {"fp8", "compressed-tensors", "exl3"});
  if (method == "modelopt") return {.exl3 = true};
  Quantization result{.exl3 = method == "exl3"};
  if (result.exl3) {
    take_exl3_scheme(scheme);
  } else if (method == "fp8") {
    result.fp8 = take_fp8_scheme(scheme);
  } else {
    take_compressed_tensors_scheme(scheme);
  }
  scheme.refuse_untaken();
  return result;
}

}  // namespace samebits
