#include "numerics/formats.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "reference/fp8.hpp"

namespace samebits {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A format as the sorted list of its magnitudes: the index of a magnitude is its bit pattern.
struct Definition {
  // `last` is the largest pattern that is no NaN. Where that is infinity, it stands for the next power of
  // two.
  Definition(int mantissa_bits, int least_unit, int last) {
    double unit = std::ldexp(1.0, least_unit);
    for (double value = 0; std::ssize(magnitudes) <= last;
         value += unit) {  // NOLINT(*FloatLoopCounter, cert-*)
      magnitudes.push_back(value);
      if (value == std::ldexp(unit, mantissa_bits + 1)) unit *= 2;
    }
  }

  [[nodiscard]] std::size_t nearest_even(double magnitude) const {
    const std::size_t above = std::ranges::upper_bound(magnitudes, magnitude) - magnitudes.begin();
    if (above == magnitudes.size()) return above - 1;
    const double middle = (magnitudes[above - 1] + magnitudes[above]) / 2;
    return magnitude > middle || (magnitude == middle && above % 2 == 0) ? above : above - 1;
  }

  std::vector<double> magnitudes;
};

template <class T>
struct Format : ::testing::Test {
  static constexpr unsigned kSign = 1U << (8 * sizeof(T) - 1);

  static Definition define() {
    if (std::is_same_v<T, F16>) return {10, -24, 0x7C00};
    return std::is_same_v<T, Bf16> ? Definition(7, -133, 0x7F80) : Definition(3, -9, 0x7E);
  }
};
using Formats = ::testing::Types<F16, Bf16, E4m3>;
TYPED_TEST_SUITE(Format, Formats);

TYPED_TEST(Format, WidensEveryPatternExactly) {
  std::vector<double> magnitudes = TestFixture::define().magnitudes;
  if (sizeof(TypeParam) == 2) magnitudes.back() = kInfinity;
  for (unsigned bits = 0; bits < 2 * TestFixture::kSign; ++bits) {
    const float got = widen(TypeParam{static_cast<decltype(TypeParam::bits)>(bits)});
    const unsigned index = bits % TestFixture::kSign;
    if (index >= magnitudes.size()) {
      ASSERT_TRUE(std::isnan(got)) << bits;
    } else {
      ASSERT_EQ(std::abs(got), magnitudes[index]) << bits;
      ASSERT_EQ(std::signbit(got), bits >= TestFixture::kSign) << bits;
    }
  }
}

// Every value and every tie with the floats on both sides, and a sweep of the floats between.
TYPED_TEST(Format, NarrowsToNearestEven) {
  const Definition definition = TestFixture::define();
  std::vector<float> inputs{kInfinity, std::numeric_limits<float>::max()};
  for (std::size_t i = 0; i + 1 < definition.magnitudes.size(); ++i) {
    for (const double point :
         {definition.magnitudes[i], (definition.magnitudes[i] + definition.magnitudes[i + 1]) / 2}) {
      const auto x = static_cast<float>(point);
      inputs.insert(inputs.end(), {std::nextafter(x, 0.0F), x, std::nextafter(x, kInfinity)});
    }
  }
  for (std::uint32_t bits = 0; bits < bits_of(kInfinity); bits += 8191)
    inputs.push_back(float_from_bits(bits));
  for (const float x : inputs) {
    const std::size_t expected = definition.nearest_even(x);
    ASSERT_EQ(narrow<TypeParam>(x).bits, expected) << std::hexfloat << x;
    ASSERT_EQ(narrow<TypeParam>(-x).bits, expected + TestFixture::kSign) << std::hexfloat << -x;
  }
}

TYPED_TEST(Format, GivesEveryNanOnePattern) {
  for (const std::uint32_t bits : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    EXPECT_EQ(narrow<TypeParam>(float_from_bits(bits)).bits, TestFixture::kSign - 1);
    EXPECT_EQ(bits_of(narrow<float>(float_from_bits(bits))), 0x7FFFFFFFU);
  }
}

TEST(E4m3, NarrowsAsTheH100Does) {
  const std::vector<std::pair<float, int>> measured{{17, 0x58},       {19, 0x5A},        {0x1p-10F, 0x00},
                                                    {0x3p-10F, 0x02}, {-0x1p-11F, 0x80}, {448, 0x7E},
                                                    {465, 0x7E},      {kInfinity, 0x7E}, {-kInfinity, 0xFE}};
  for (const auto& [x, byte] : measured) EXPECT_EQ(narrow<E4m3>(x).bits, byte) << x;
}

TEST(E4m3, AgreesWithTheReferenceDecoder) {
  for (int bits = 0; bits < 256; ++bits) {
    const auto byte = static_cast<std::uint8_t>(bits);
    EXPECT_EQ(bits_of(widen(E4m3{byte})),
              bits_of(narrow<float>(static_cast<float>(reference::decode_e4m3(byte)))));
  }
}

TEST(E8m0, WidensToPowersOfTwo) {
  for (int bits = 0; bits < 255; ++bits) {
    EXPECT_EQ(widen(E8m0{static_cast<std::uint8_t>(bits)}), std::ldexp(1.0, bits - 127));
  }
  EXPECT_TRUE(std::isnan(widen(E8m0{255})));
}

}  // namespace
}  // namespace samebits
