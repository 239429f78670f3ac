// What a loader derives from a layer's scales.
#include <algorithm>
#include <cmath>

#include "core/check.hpp"
#include "numerics/formats.hpp"
#include "samebits/exl3.hpp"

namespace samebits {
namespace {

void check_host_vector(std::string_view function, std::string_view name, const TensorView& view,
                       DType dtype) {
  Checker check(function);
  check.tensor(name, view).dtype(dtype).rank(1).packed();
  check.require(!view.device.is_cuda(), "{} must be on the CPU", name);
}

}  // namespace

int exl3_input_exponent(const TensorView& suh) {
  check_host_vector("exl3_input_exponent", "suh", suh, DType::f16);
  float largest = 0;
  for (const F16 scale : std::span(suh.as<const F16>(), suh.elements())) {
    if (std::isfinite(widen(scale))) largest = std::max(largest, std::abs(widen(scale)));
  }
  return largest == 0 ? 0 : -1 - std::ilogb(largest);
}

Tensor exl3_unpack_signs(const TensorView& packed) {
  check_host_vector("exl3_unpack_signs", "packed", packed, DType::i16);
  Tensor signs(DType::f16, {packed.elements() * 16});
  for (std::int64_t i = 0; i < signs.view().elements(); ++i) {
    const bool negative = (packed.as<std::uint16_t>()[i / 16] >> i % 16 & 1) != 0;
    signs.as<F16>()[i] = narrow<F16>(negative ? -1.0F : 1.0F);
  }
  return signs;
}

}  // namespace samebits
