#include "ops/attention/order.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

namespace samebits::attention {
namespace {

TEST(AttentionOrder, SegmentsAreWholeTilesThatGrow) {
  for (const int head_size : {64, 128, 256}) {
    int length = kShortestSegment;
    for (int index = 0; segment_start(index, head_size) < 1 << 24; ++index) {
      const int start = segment_start(index, head_size);
      const int end = segment_start(index + 1, head_size);
      ASSERT_TRUE(end - start == length || end - start == 2 * length) << index;
      length = end - start;
      ASSERT_EQ(start % kTileKeys, 0);
      ASSERT_EQ(segment_count(start, head_size), index);
      ASSERT_EQ(segment_count(start + 1, head_size), index + 1);
    }
  }
  EXPECT_EQ(segment_count(8192, 128), 28);
  EXPECT_EQ(segment_count(262144, 128), 188);
  EXPECT_EQ(segment_count(2051, 256), 17);
}

template <class Half>
void check_cubic_weights(double binades) {
  constexpr float kLevel = 37.0F;
  const CubicWeigher<Half> weigher(kLevel, 1.0F);
  double worst = 0;
  // Every fraction that the weigher can tell apart.
  for (const float whole : {-100.0F, -1.0F, 7.5F}) {
    for (int i = 0; i < 1 << 16; ++i) {
      const float above = whole + static_cast<float>(i) * 0x1p-16F;
      worst = std::max(worst, std::abs(weigher(kLevel + above) / std::exp2(above + binades) - 1));
    }
  }
  EXPECT_LT(worst, 1.04e-4);
  // In the lowest binade, a cubic that overshot would wrap round to NaN.
  for (int i = 0; i < 1 << 16; ++i) {
    const float weight = weigher(kLevel - 118.0F + static_cast<float>(i) * 0x1p-16F);
    ASSERT_TRUE(weight >= 0 && weight < std::exp2(binades - 116)) << i;
  }
  for (const float vanishing : {kLevel - 118.0F, -1e30F, -INFINITY}) {
    EXPECT_EQ(narrow<Half>(weigher(vanishing)).bits, 0);
  }
  EXPECT_EQ(narrow<Half>(CubicWeigher<Half>(kEmptyLevel, 1.0F)(-INFINITY)).bits, 0);
  EXPECT_TRUE(std::isfinite(widen(narrow<Half>(weigher(kLevel + kHeadroom + 0.5F)))));
}

TEST(AttentionOrder, WeightsOfVersion1ArePowersOfTwoToFourDigits) {
  check_cubic_weights<Bf16>(-9);
  check_cubic_weights<F16>(6);
}

template <class Half>
void check_weights(double binades, double roundoff) {
  constexpr float kLevel = 37.0F;
  const Weigher<Half> weigher(kLevel, 1.0F);
  const auto weight = [&](float score) { return widen(narrow<Half>(weigher(score))); };
  double worst = 0;
  for (const float whole : {-19.0F, -1.0F, 7.5F}) {
    for (int i = 0; i < 1 << 16; ++i) {
      const float above = whole + static_cast<float>(i) * 0x1p-16F;
      worst = std::max(worst, std::abs(weight(kLevel + above) / std::exp2(above + binades) - 1));
    }
  }
  EXPECT_LT(worst, roundoff + 3e-7);
  for (const float vanishing : {kLevel - 118.0F, -1e30F, -INFINITY}) EXPECT_EQ(bits_of(weight(vanishing)), 0);
  EXPECT_EQ(narrow<Half>(Weigher<Half>(kEmptyLevel, 1.0F)(-INFINITY)).bits, 0);
  EXPECT_TRUE(std::isfinite(weight(kLevel + kHeadroom + 0.5F)));
}

TEST(AttentionOrder, WeightsAreRoundedPowersOfTwo) {
  check_weights<Bf16>(-9, 0x1p-8);
  check_weights<F16>(6, 0x1p-11);
}

TEST(AttentionOrder, LevelsRiseOnlyPastTheHeadroom) {
  EXPECT_EQ(next_level(kEmptyLevel, -2.5F, 1.0F), -2.0F);
  EXPECT_EQ(next_level(3.0F, 11.0F, 1.0F), 3.0F);
  EXPECT_EQ(next_level(3.0F, 11.25F, 1.0F), 12.0F);
  EXPECT_EQ(next_level(kEmptyLevel, -INFINITY, 1.0F), kEmptyLevel);
  for (const float bad : {NAN, INFINITY, 1e7F}) EXPECT_EQ(next_level(3.0F, bad, 1.0F), kBrokenLevel);
  EXPECT_EQ(next_level(kBrokenLevel, 1.0F, 1.0F), kBrokenLevel);
  EXPECT_EQ(level_factor(0.0F, 126.0F), 0x1p-126F);
  EXPECT_EQ(level_factor(0.0F, 127.0F), 0.0F);
}

TEST(AttentionOrder, AMaskedSegmentCannotChangeTheSignOfZero) {
  const float total = -0.0F;
  const float after_masked_segment = merge(total, 1.0F, 0.0F, 0.0F);
  ASSERT_NE(bits_of(after_masked_segment), bits_of(total));
  EXPECT_EQ(bits_of(normalise(after_masked_segment, 0.5F)), bits_of(normalise(total, 0.5F)));
}

}  // namespace
}  // namespace samebits::attention
