// The number formats, with conversions that give the same bits on the host and the device.
// Widening is exact. Narrowing rounds once, to nearest even, and gives every NaN one pattern.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/portable.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

struct Bf16 {
  std::uint16_t bits;
};
struct F16 {
  std::uint16_t bits;
};
struct E4m3 {
  std::uint8_t bits;
};
struct E8m0 {
  std::uint8_t bits;
};

// The NaNs that a GPU's arithmetic and conversions produce.
inline constexpr std::uint32_t kNanF32 = 0x7FFFFFFF;
inline constexpr std::uint16_t kNan16 = 0x7FFF;
inline constexpr std::uint8_t kNanE4m3 = 0x7F;
inline constexpr float kMaxE4m3 = 448.0F;

SAMEBITS_HD std::uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<std::uint32_t>(value);
#endif
}

SAMEBITS_HD float float_from_bits(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

SAMEBITS_HD bool is_nan(float value) { return value != value; }  // NOLINT(misc-redundant-expression)

namespace detail {

// The magnitude bits of `value` in a format with the given fields. Past its range they keep counting up.
template <int MantissaBits, int Bias>
SAMEBITS_HD std::uint32_t round_magnitude(float value) {
  constexpr int kDropped = 23 - MantissaBits;
  constexpr std::uint32_t kLeastNormal = std::uint32_t{128 - Bias} << 23;
  const std::uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
  if (magnitude < kLeastNormal) {
    // Adding a number whose last place is the format's least subnormal does the rounding.
    constexpr std::uint32_t kRounder = kLeastNormal + (std::uint32_t{kDropped} << 23);
    return bits_of(float_from_bits(magnitude) + float_from_bits(kRounder)) - kRounder;
  }
  const std::uint32_t rebiased = magnitude - kLeastNormal + (1U << 23);
  return (rebiased + (1U << (kDropped - 1)) - 1 + ((rebiased >> kDropped) & 1)) >> kDropped;
}

// The value of finite magnitude bits in a format with the given fields.
template <int MantissaBits, int Bias>
SAMEBITS_HD float widen_magnitude(std::uint32_t magnitude) {
  if (magnitude >> MantissaBits == 0) {
    return static_cast<float>(magnitude) * float_from_bits(std::uint32_t{128 - Bias - MantissaBits} << 23);
  }
  return float_from_bits((magnitude << (23 - MantissaBits)) + (std::uint32_t{127 - Bias} << 23));
}

}  // namespace detail

SAMEBITS_HD float widen(float value) { return value; }
SAMEBITS_HD float widen(Bf16 value) { return float_from_bits(std::uint32_t{value.bits} << 16); }

SAMEBITS_HD float widen(F16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const std::uint32_t magnitude = value.bits & 0x7FFFU;
  if (magnitude > 0x7C00) return float_from_bits(kNanF32);
  const float wide =
      magnitude == 0x7C00 ? float_from_bits(0x7F800000) : detail::widen_magnitude<10, 15>(magnitude);
  return (value.bits & 0x8000U) != 0 ? -wide : wide;
#endif
}

SAMEBITS_HD float widen(E4m3 value) {
  const std::uint32_t magnitude = value.bits & 0x7FU;
  if (magnitude == kNanE4m3) return float_from_bits(kNanF32);
  const float wide = detail::widen_magnitude<3, 7>(magnitude);
  return (value.bits & 0x80U) != 0 ? -wide : wide;
}

SAMEBITS_HD float widen(E8m0 value) {
  if (value.bits == 0xFF) return float_from_bits(kNanF32);
  return float_from_bits(value.bits == 0 ? 1U << 22
                                         : std::uint32_t{value.bits} << 23);  // 2^-127 is subnormal.
}

// f16 and bf16 overflow to infinity; e4m3 has none and saturates at 448.
template <class T>
SAMEBITS_HD T narrow(float value);

template <>
SAMEBITS_HD float narrow<float>(float value) {
  return is_nan(value) ? float_from_bits(kNanF32) : value;
}

template <>
SAMEBITS_HD Bf16 narrow<Bf16>(float value) {
#ifdef __CUDA_ARCH__
  Bf16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const std::uint32_t bits = bits_of(value);
  return {is_nan(value) ? kNan16 : static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)};
#endif
}

template <>
SAMEBITS_HD F16 narrow<F16>(float value) {
#ifdef __CUDA_ARCH__
  F16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  if (is_nan(value)) return {kNan16};
  const std::uint32_t magnitude = detail::round_magnitude<10, 15>(value);
  return {static_cast<std::uint16_t>((bits_of(value) >> 16 & 0x8000) |
                                     (magnitude < 0x7C00 ? magnitude : 0x7C00))};
#endif
}

template <>
SAMEBITS_HD E4m3 narrow<E4m3>(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return {static_cast<std::uint8_t>(pair)};
#else
  if (is_nan(value)) return {kNanE4m3};
  const std::uint32_t magnitude = detail::round_magnitude<3, 7>(value);
  return {static_cast<std::uint8_t>((bits_of(value) >> 24 & 0x80) | (magnitude < 0x7E ? magnitude : 0x7E))};
#endif
}

#ifdef __CUDACC__
// Two values in one instruction, `low` in the low half.
template <class Half>
__device__ __forceinline__ std::uint32_t narrow_pair(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<Half, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(std::is_same_v<Half, F16>, "only 16-bit formats pair up in a register");
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
#endif

// Element `index` of an f32, bf16 or f16 array whose type is known only at run time.
SAMEBITS_HD float load_float(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::bf16) return widen(static_cast<const Bf16*>(data)[index]);
  if (dtype == DType::f16) return widen(static_cast<const F16*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

SAMEBITS_HD void store_float(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::bf16) {
    static_cast<Bf16*>(data)[index] = narrow<Bf16>(value);
  } else if (dtype == DType::f16) {
    static_cast<F16*>(data)[index] = narrow<F16>(value);
  } else {
    static_cast<float*>(data)[index] = narrow<float>(value);
  }
}

// Calls body(T{}) with T the element type of an f32, bf16 or f16 tensor.
template <class Body>
decltype(auto) with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::bf16) return body(Bf16{});
  if (dtype == DType::f16) return body(F16{});
  return body(float{});
}

}  // namespace samebits
