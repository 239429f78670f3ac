// The arithmetic and the bytes of quantized caches, for twins and kernels alike. See
// docs/orders/cache-formats.md.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"
#include "numerics/e2m1.hpp"
#include "numerics/formats.hpp"
#include "ops/rowwise/quantize/order.hpp"

namespace samebits::attention {

// `largest` is of the values' magnitude_bits(). One that is not finite makes every value of its group NaN.
SAMEBITS_HD float largest_or_nan(std::uint32_t largest) {
  return float_from_bits(largest >= 0x7F800000 ? kNanF32 : largest);
}

// A power of two, so that dividing and multiplying by it are exact.
SAMEBITS_HD float fp8_cache_scale(std::uint32_t largest) {
  constexpr float kFloor = 1e-4F;
  const float least = largest_or_nan(largest) / kMaxE4m3;
  if (is_nan(least)) return float_from_bits(kNanF32);
  return float_from_bits((bits_of(least > kFloor ? least : kFloor) + 0x007FFFFF) & 0x7F800000);
}

SAMEBITS_HD E4m3 fp8_cache_code(float value, float scale) { return narrow<E4m3>(value * (1.0F / scale)); }

// A head of keys or of values has its codes, then its scale, then four zero bytes.
struct Fp8HeadTail {
  float scale;
  std::uint32_t zero;
};

inline constexpr int kNvfp4Group = 16;
inline constexpr float kMaxE2m1 = 6.0F;

SAMEBITS_HD float nvfp4_token_scale(std::uint32_t largest) {
  return narrow<float>(largest_or_nan(largest) / (kMaxE2m1 * kMaxE4m3));
}

SAMEBITS_HD E4m3 nvfp4_group_scale(std::uint32_t largest, float token_scale) {
  return token_scale == 0 ? E4m3{} : narrow<E4m3>(float_from_bits(largest) / (kMaxE2m1 * token_scale));
}

// `step` is the product of the two scales. Under a step of NaN any code reads as NaN.
SAMEBITS_HD std::uint32_t nvfp4_code(float value, float step) {
  if (step == 0 || is_nan(step)) return 0;
  const std::uint32_t magnitude = detail::round_magnitude<1, 1>(value / step);
  return (bits_of(value) >> 28 & 8) | (magnitude < 7 ? magnitude : 7);
}

// For twins. `out` gets the values as `dtype`, which is bf16 or f16.
void encode_fp8(const void* values, DType dtype, int count, std::byte* codes, float& scale);
void decode_fp8(const std::byte* codes, float scale, int count, void* out, DType dtype);

inline void encode_fp8_head(const void* values, DType dtype, int size, std::byte* head) {
  auto& tail = *reinterpret_cast<Fp8HeadTail*>(head + size) = {};
  encode_fp8(values, dtype, size, head, tail.scale);
}

inline void decode_fp8_head(const std::byte* head, int size, void* out, DType dtype) {
  decode_fp8(head, reinterpret_cast<const Fp8HeadTail*>(head + size)->scale, size, out, dtype);
}

}  // namespace samebits::attention
