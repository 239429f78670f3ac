// Elementary functions made of IEEE basic operations alone, so that their bits depend on neither the
// processor nor the C library. docs/orders/numerics.md gives their errors.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/portable.hpp"
#include "numerics/formats.hpp"

namespace samebits::elementary {
namespace detail {

// c0 + x (c1 + x (...)), one fma a term.
template <class T, class... Rest>
SAMEBITS_HD T horner([[maybe_unused]] T x, T c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0;
  } else {
    return std::fma(horner<T>(x, rest...), x, c0);
  }
}

// NaN becomes `low`.
SAMEBITS_HD float clamp(float x, float low, float high) {
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(x, low), high);
#else
  const float raised = x > low ? x : low;
  return raised < high ? raised : high;
#endif
}

// Adding one of these rounds to an integer, and leaves that integer in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23F;
inline constexpr double kRounder64 = 0x1.8p52;

// factor * 2^exponent, with the factor within about sqrt(2) of 1.
struct Power {
  float factor;
  int exponent;
};

// 2^(n + fraction), given n + kRounder. The polynomial minimises the relative error on [-1/2, 1/2].
SAMEBITS_HD Power power_from(float rounded, float fraction) {
  return {horner(fraction, 1.0F, 0x1.62e430p-1F, 0x1.ebfbdcp-3F, 0x1.c6af7cp-5F, 0x1.3b2de0p-7F,
                 0x1.5f0830p-10F, 0x1.416b5cp-13F),
          static_cast<int>(bits_of(rounded) - bits_of(kRounder))};
}

SAMEBITS_HD Power power_of_e(float x) {
  constexpr float kLog2eHigh = 0x1.715476p0F;
  constexpr float kLog2eLow = 0x1.4ae0c0p-26F;
  const float rounded = std::fma(x, kLog2eHigh, kRounder);
  return power_from(rounded, std::fma(x, kLog2eLow, std::fma(x, kLog2eHigh, kRounder - rounded)));
}

// For exponents from -126 to 127; 128 gives infinity.
SAMEBITS_HD float two_to(int exponent) {
  return float_from_bits(static_cast<std::uint32_t>(exponent + 127) << 23);
}

// The first product is exact, so a subnormal result is rounded once.
SAMEBITS_HD float value_of(Power power) {
  const int half = power.exponent >> 1;
  return power.factor * two_to(half) * two_to(power.exponent - half);
}

// 1 + e^-x. It is 1 well before x = 32, and infinite below x = -127.5 ln 2.
SAMEBITS_HD float logistic_denominator(float x) {
  const Power power = power_of_e(clamp(-x, -32.0F, 88.5F));
  return std::fma(power.factor, two_to(power.exponent), 1.0F);
}

// For a positive, normal x.
SAMEBITS_HD double log2(double x) {
  constexpr std::int64_t kSqrtHalfBits = 0x3FE6A09E667F3BCD;
  const auto bits = std::bit_cast<std::int64_t>(x);
  const std::int64_t exponent = (bits - kSqrtHalfBits) >> 52;
  const auto factor = std::bit_cast<double>(bits - (exponent << 52));
  // ln(factor) = 2 atanh(t).
  const double t = (factor - 1) / (factor + 1);
  const double series = horner(t * t, 1.0, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11, 1.0 / 13, 1.0 / 15,
                               1.0 / 17, 1.0 / 19, 1.0 / 21);
  constexpr double kTwiceLog2e = 0x1.71547652b82fep1;
  return std::fma(t * series, kTwiceLog2e, static_cast<double>(exponent));
}

// For |x| <= 1022.
SAMEBITS_HD double exp2(double x) {
  constexpr double kLn2 = 0x1.62e42fefa39efp-1;
  const double whole = (x + kRounder64) - kRounder64;
  const double series =
      horner((x - whole) * kLn2, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040,
             1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800);
  return series * std::bit_cast<double>((static_cast<std::int64_t>(whole) + 1023) << 52);
}

SAMEBITS_HD double nan64() { return std::bit_cast<double>(std::uint64_t{0x7FFFFFFFFFFFFFFF}); }

}  // namespace detail

// exp2 and exp underflow gradually and overflow to infinity. exp2 is exact at the integers.
SAMEBITS_HD float exp2(float x) {
  const float bounded = detail::clamp(x, -160.0F, 160.0F);
  const float rounded = bounded + detail::kRounder;
  const float result = detail::value_of(detail::power_from(rounded, bounded + (detail::kRounder - rounded)));
  return is_nan(x) ? float_from_bits(kNanF32) : result;
}

SAMEBITS_HD float exp(float x) {
  const float result = detail::value_of(detail::power_of_e(detail::clamp(x, -110.0F, 110.0F)));
  return is_nan(x) ? float_from_bits(kNanF32) : result;
}

// 1 / (1 + e^-x). Zero below x = -88.38.
SAMEBITS_HD float sigmoid(float x) {
  const float result = 1.0F / detail::logistic_denominator(x);
  return is_nan(x) ? float_from_bits(kNanF32) : result;
}

// x / (1 + e^-x). It is -0 below x = -88.38, but NaN at minus infinity, so that an overflow stays visible.
SAMEBITS_HD float silu(float x) { return narrow<float>(x / detail::logistic_denominator(x)); }

// NaN unless the base is positive and normal, and the result lies in [2^-1022, 2^1022].
SAMEBITS_HD double pow(double base, double exponent) {
  const bool normal = base >= 0x1p-1022 && base <= 0x1.fffffffffffffp1023;
  if (!normal) return detail::nan64();
  const double power = exponent * detail::log2(base);
  return power >= -1022 && power <= 1022 ? detail::exp2(power) : detail::nan64();
}

struct SinCos {
  double sin;
  double cos;
};

// NaN unless |angle| <= 2^40.
SAMEBITS_HD SinCos sincos(double angle) {
  constexpr double kTwoOverPi = 0x1.45f306dc9c883p-1;
  constexpr double kHalfPiHigh = 0x1.921fb54442d18p0;
  constexpr double kHalfPiLow = 0x1.1a62633145c07p-54;
  const bool in_range = angle >= -0x1p40 && angle <= 0x1p40;
  if (!in_range) return {detail::nan64(), detail::nan64()};
  // The inner fma is exact, and the two parts of pi/2 are good to 2^-108.
  const double quarters = std::fma(angle, kTwoOverPi, detail::kRounder64) - detail::kRounder64;
  const double r = std::fma(-quarters, kHalfPiLow, std::fma(-quarters, kHalfPiHigh, angle));
  const double sin = r * detail::horner(r * r, 1.0, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880,
                                        -1.0 / 39916800, 1.0 / 6227020800, -1.0 / 1307674368000);
  const double cos = detail::horner(r * r, 1.0, -1.0 / 2, 1.0 / 24, -1.0 / 720, 1.0 / 40320, -1.0 / 3628800,
                                    1.0 / 479001600, -1.0 / 87178291200, 1.0 / 20922789888000);
  switch (static_cast<std::int64_t>(quarters) & 3) {
    case 0:
      return {sin, cos};
    case 1:
      return {cos, -sin};
    case 2:
      return {-sin, -cos};
    default:
      return {-cos, sin};
  }
}

}  // namespace samebits::elementary
