// The arithmetic of attention outside the tensor cores, shared by the twin and the kernels. Nothing here
// knows where keys come from: a position is a place in a row's list of keys. See docs/orders/attention.md.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/portable.hpp"
#include "numerics/formats.hpp"
#include "numerics/hardware_exp2.hpp"

namespace samebits::attention {

// The numerics version in which this order began. Before it, only the weights differ.
inline constexpr int kOrderSince = 2;

// A row's level is looked at once in this many keys.
inline constexpr int kTileKeys = 64;

// Segments double in length each time the position quadruples, so both grow as the root of the context.
inline constexpr int kShortestSegmentLog2 = 7;
inline constexpr int kShortestSegment = 1 << kShortestSegmentLog2;

// Where segments first double. A whole sparse list, at head size 256, lies before that.
SAMEBITS_HD constexpr int first_band_end(int head_size) { return head_size == 256 ? 4096 : 1024; }

// The first position of segment `index`.
SAMEBITS_HD constexpr int segment_start(int index, int head_size) {
  int start = 0;
  for (int end = first_band_end(head_size), shift = kShortestSegmentLog2;; end *= 4, ++shift) {
    const int in_band = (end - start) >> shift;
    if (index <= in_band) return start + (index << shift);
    index -= in_band;
    start = end;
  }
}

// How many segments the first `keys` positions reach into.
SAMEBITS_HD constexpr int segment_count(int keys, int head_size) {
  int count = 0;
  int start = 0;
  for (int end = first_band_end(head_size), shift = kShortestSegmentLog2;; end *= 4, ++shift) {
    if (keys <= end) return count + ((keys - start + (1 << shift) - 1) >> shift);
    count += (end - start) >> shift;
    start = end;
  }
}

// A level is an integer, held in a float, near the largest base-2 logit so far. Weights and sums are relative
// to 2^level, so moving them to another level is exact.
inline constexpr float kLevelLimit = 0x1p23F;
inline constexpr float kEmptyLevel = -kLevelLimit;
inline constexpr float kBrokenLevel = INFINITY;  // After a logit that is NaN or past the limit. It stays.
// A level is left alone until a logit passes it by this much, so most tiles need no rescale.
inline constexpr float kHeadroom = 8.0F;

// Turns a score into a base-2 logit.
SAMEBITS_HD float logit_scale(float scale) { return scale * 0x1.715476p0F; }

// NaN if either is.
SAMEBITS_HD float max_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#else
  return a > b || is_nan(a) ? a : b;
#endif
}

// The level after a tile whose largest score is `top_score`.
SAMEBITS_HD float next_level(float level, float top_score, float to_logit) {
  const float logit = top_score * to_logit;
  const float top = logit <= kLevelLimit ? ceilf(logit) : kBrokenLevel;
  return top > level + kHeadroom ? top : level;
}

// 2^(from - to) for levels with from <= to, or 0 where that is below 2^-126.
SAMEBITS_HD float level_factor(float from, float to) {
  return float_from_bits(static_cast<std::uint32_t>(fmaxf(from - to + 127.0F, 0.0F)) << 23);
}

// A sum after one more segment. One of the factors is 1.
SAMEBITS_HD float merge(float total, float total_factor, float part, float part_factor) {
  return fmaf(part, part_factor, total * total_factor);
}

// Scores to weights, which must then be narrowed to Half: 2^(logit - level) times 2^-9 for bf16, or 2^6 for
// f16, which puts the largest possible weight just inside that type's range.
template <class Half>
class Weigher {
 public:
  SAMEBITS_HD Weigher(float level, float to_logit)
      : to_logit_(to_logit), offset_((std::is_same_v<Half, F16> ? 6.0F : -9.0F) - level) {}

  SAMEBITS_HD float operator()(float score) const { return hardware_exp2(fmaf(score, to_logit_, offset_)); }

 private:
  float to_logit_;
  float offset_;
};

// The same in numerics version 1, in six instructions. Narrowed to Half, a logit of -infinity, or one that is
// 118 below the level, weighs +0.
template <class Half>
class CubicWeigher {
 public:
  SAMEBITS_HD CubicWeigher(float level, float to_logit)
      : slope_(to_logit * -0x1p-8F), offset_((level + (256.0F - kBinadesBelowLevel)) * 0x1p-8F) {}

  SAMEBITS_HD float operator()(float score) const {
    // With y = logit - level + 118, t = 1 - y / 256 lies in (0.5, 1], so its bits count down in steps of
    // 2^-16 of y. Saturation holds y at 0 or above, at no cost.
    const std::uint32_t t = bits_of(saturate(fmaf(score, slope_, offset_)));
    // Shifted up, y's integer part is an exponent and its fraction f a mantissa: 2^floor(y) (1 + f). The
    // cubic is -2 + (1 + f - 2^f), whose bits, added as an integer, bend that line into 2^y to
    // within 1.04e-4.
    const float z = fmaf(low_half_over_128(t), 0x1.b6054ep-2F * kRoot, -0x1.bcbdb0p5F * kRoot);
    const float cubic =
        fmaf(fmaf(z, z, -0x1.38d190p0F * kRoot * kRoot), z, -0x1.3783a2p1F * kRoot * kRoot * kRoot);
    return float_from_bits(bits_of(cubic) - t * 128U);
  }

 private:
  static constexpr float kBinadesBelowLevel = 118.0F;
  // The cubic's exponent adds to the weight's, so scaling it by 32^3 moves weights into f16's range.
  static constexpr float kRoot = std::is_same_v<Half, F16> ? 32.0F : 1.0F;

  SAMEBITS_HD static float saturate(float value) {
#ifdef __CUDA_ARCH__
    return __saturatef(value);
#else
    return value > 0.0F ? (value < 1.0F ? value : 1.0F) : 0.0F;
#endif
  }

  // 128 + (bits mod 2^16) / 2^16.
  SAMEBITS_HD static float low_half_over_128(std::uint32_t bits) {
    constexpr std::uint32_t k128 = 0x43000000;
#ifdef __CUDA_ARCH__
    return float_from_bits(__byte_perm(bits, k128, 0x7610));
#else
    return float_from_bits((bits & 0xFFFF) | k128);
#endif
  }

  float slope_;
  float offset_;
};

// What is stored of a segment's sum. After a broken level the sums depend on the schedule, and mean nothing.
SAMEBITS_HD float stored_sum(float sum, float level) {
  const float stored = sum * (level < kBrokenLevel ? 1.0F : float_from_bits(kNanF32));
#ifdef __CUDA_ARCH__
  return stored;  // A GPU's product is already the one NaN.
#else
  return narrow<float>(stored);
#endif
}

// What a row's sums are multiplied by at the end. NaN if its largest logit was out of range.
SAMEBITS_HD float normaliser(float level, float weight_sum) {
  return level > kEmptyLevel && level < kBrokenLevel ? 1.0F / weight_sum : float_from_bits(kNanF32);
}

// Adding +0 removes the sign of a zero sum, the one thing that a wholly masked segment could change. Infinity
// becomes NaN, so a kernel need only know that a row met a non-finite value, and not which.
SAMEBITS_HD float normalise(float sum, float factor) {
  const float value = fmaf(sum, factor, 0.0F);
  return fabsf(value) < INFINITY ? value : float_from_bits(kNanF32);
}

}  // namespace samebits::attention
