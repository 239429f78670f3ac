#include "ops/attention/cache_formats.hpp"

#include <algorithm>
#include <array>

namespace samebits::attention {

void encode_fp8(const void* values, DType dtype, int count, std::byte* codes, float& scale) {
  std::uint32_t largest = 0;
  for (int i = 0; i < count; ++i) largest = std::max(largest, magnitude_bits(load_float(values, dtype, i)));
  scale = fp8_cache_scale(largest);
  for (int i = 0; i < count; ++i)
    codes[i] = std::byte{fp8_cache_code(load_float(values, dtype, i), scale).bits};
}

SAMEBITS_CPU_CLONES void decode_fp8(const std::byte* codes, float scale, int count, void* out, DType dtype) {
  static const auto kValues = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < std::ssize(values); ++code)
      values[code] = widen(E4m3{static_cast<std::uint8_t>(code)});
    return values;
  }();
  for (int i = 0; i < count; ++i) store_float(out, dtype, i, kValues[std::to_integer<int>(codes[i])] * scale);
}

}  // namespace samebits::attention
