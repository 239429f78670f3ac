// Each test of errors prints what it measured, for docs/orders/numerics.md.
#include "numerics/elementary.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

namespace samebits {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

class LargestError {
 public:
  void add(long double error) {
    if (std::isnan(error) || std::abs(error) > largest_) largest_ = static_cast<double>(std::abs(error));
  }
  void expect_below(double bound, const char* what) const {
    fmt::print("{}: {:.3g}\n", what, largest_);
    EXPECT_LT(largest_, bound) << what;
  }

 private:
  double largest_ = 0;
};

// In units of the exact result's last place, over one in 2039 of the floats in [low, high].
LargestError ulp_error(float (*function)(float), long double (*exact)(long double), float low, float high) {
  LargestError error;
  for (std::uint64_t bits = 0; bits <= 0xFFFFFFFF; bits += 2039) {
    const float x = float_from_bits(bits);
    if (std::isnan(x) || x < low || x > high) continue;
    const long double expected = exact(x);
    const int last_place = std::max(std::ilogb(expected), -126) - 23;
    error.add(std::ldexp(function(x) - expected, -last_place));
  }
  return error;
}

TEST(Elementary, FloatErrors) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  const auto exp2 = [](long double x) { return std::exp2(x); };
  const auto exp = [](long double x) { return std::exp(x); };
  const auto sigmoid = [](long double x) { return 1 / (1 + std::exp(-x)); };
  const auto silu = [](long double x) { return x / (1 + std::exp(-x)); };
  ulp_error(elementary::exp2, exp2, -200, 127.99F).expect_below(1.0, "exp2, ulp");
  ulp_error(elementary::exp, exp, -200, 88.72F).expect_below(1.2, "exp, ulp");
  ulp_error(elementary::sigmoid, sigmoid, -88.37F, kLargest).expect_below(2.5, "sigmoid, ulp");
  ulp_error(elementary::silu, silu, -88.37F, kLargest).expect_below(2.5, "silu, ulp");
}

TEST(Elementary, Exp2IsExactAtIntegers) {
  for (int n = -149; n < 128; ++n) EXPECT_EQ(elementary::exp2(static_cast<float>(n)), std::ldexp(1.0F, n));
}

TEST(Elementary, FloatLimits) {
  for (const auto function : {elementary::exp2, elementary::exp}) {
    EXPECT_EQ(function(-0.0F), 1);
    for (const float x : {150.5F, 1e30F, kInfinity}) {
      EXPECT_EQ(function(x), kInfinity);
      EXPECT_EQ(bits_of(function(-x)), 0U);
    }
  }
  for (const float x : {88.38F, 1e30F}) {
    EXPECT_EQ(bits_of(elementary::sigmoid(-x)), 0U);
    EXPECT_EQ(bits_of(elementary::silu(-x)), bits_of(-0.0F));
  }
  EXPECT_EQ(elementary::sigmoid(0), 0.5);
  EXPECT_EQ(elementary::sigmoid(kInfinity), 1);
  EXPECT_EQ(elementary::sigmoid(-kInfinity), 0);
  EXPECT_EQ(bits_of(elementary::silu(-0.0F)), bits_of(-0.0F));
  EXPECT_EQ(elementary::silu(kInfinity), kInfinity);
  EXPECT_EQ(bits_of(elementary::silu(-kInfinity)), kNanF32);
  for (const auto function : {elementary::exp2, elementary::exp, elementary::sigmoid, elementary::silu}) {
    EXPECT_EQ(bits_of(function(float_from_bits(0xFF800123))), kNanF32);
  }
}

TEST(Elementary, DoubleErrors) {
  std::mt19937_64 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  const auto uniform = [&] { return static_cast<double>(random() >> 11) * 0x1p-53; };
  LargestError power;
  LargestError rotation;
  for (int i = 0; i < 200000; ++i) {
    const double base = std::ldexp(1 + uniform(), i % 30);
    const double exponent = 2 * uniform() - 1;
    power.add(elementary::pow(base, exponent) / std::pow(static_cast<long double>(base), exponent) - 1);
    const double angle = std::ldexp(2 * uniform() - 1, i % 41);
    const elementary::SinCos got = elementary::sincos(angle);
    rotation.add(got.sin - std::sin(static_cast<long double>(angle)));
    rotation.add(got.cos - std::cos(static_cast<long double>(angle)));
  }
  power.expect_below(4e-15, "pow, relative");
  rotation.expect_below(2.5e-16, "sincos, absolute");
}

TEST(Elementary, DoubleLimits) {
  EXPECT_EQ(elementary::pow(10000, -0.0), 1);
  EXPECT_EQ(elementary::pow(4, -511), 0x1p-1022);
  EXPECT_EQ(elementary::sincos(0).sin, 0);
  EXPECT_EQ(elementary::sincos(0).cos, 1);
  const double nan = std::numeric_limits<double>::quiet_NaN();
  for (const double base : {0.0, -2.0, 1e-310, double{kInfinity}, nan}) {
    EXPECT_TRUE(std::isnan(elementary::pow(base, 0.5))) << base;
  }
  for (const double x : {0x1.1p40, -0x1.1p40, double{kInfinity}, nan}) {
    EXPECT_TRUE(std::isnan(elementary::pow(2, x))) << x;
    EXPECT_TRUE(std::isnan(elementary::sincos(x).sin) && std::isnan(elementary::sincos(x).cos)) << x;
  }
}

}  // namespace
}  // namespace samebits
