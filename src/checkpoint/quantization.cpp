#include "checkpoint/quantization.hpp"

#include "checkpoint/config.hpp"
#include "checkpoint/exl3_layout.hpp"

namespace samebits {

Quantization take_quantization(Config& config) {
  if (!config.has("quantization_config")) return {};
  Config scheme = config.section("quantization_config");
  const Json method = scheme.one_of("quant_method", {"fp8", "compressed-tensors", "exl3"});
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
