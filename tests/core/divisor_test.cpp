#include "core/divisor.hpp"

#include <gtest/gtest.h>

#include <limits>

namespace samebits {
namespace {

TEST(Divisor, IsExactAroundEveryKindOfMultiple) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const int value : {1, 2, 3, 7, 16, 17, 511, 512, 513, 100003, kLargest}) {
    const int last = kLargest / value * value;
    for (const int dividend : {0, 1, value - 1, value, last - 1, last, kLargest}) {
      EXPECT_EQ(Divisor::of(value).divide(dividend), dividend / value) << dividend << " / " << value;
    }
  }
}

}  // namespace
}  // namespace samebits
