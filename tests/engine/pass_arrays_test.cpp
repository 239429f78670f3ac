#include "engine/pass_arrays.hpp"

#include <gtest/gtest.h>

#include <array>
#include <vector>

namespace samebits {
namespace {

constexpr std::int64_t kPageSize = 16;

TEST(PassShape, KnowsWhenAPrefixIsStillBeingWritten) {
  constexpr std::array<Page, 3> kWriter{5, 6, 7};
  const auto constant_past = [&](std::int64_t from, std::size_t count, const std::vector<Page>& reader) {
    const Pass pass{.pieces = {{.tokens = {1}, .position = 2 * kPageSize, .pages = reader},
                               {.tokens = std::vector<Token>(count), .position = from, .pages = kWriter}}};
    return PassShape::of(pass, kPageSize).constant_past;
  };
  EXPECT_FALSE(constant_past(0, 40, {5, 6, 9}));
  EXPECT_FALSE(constant_past(0, 40, {4, 6, 9}));
  EXPECT_FALSE(constant_past(31, 1, {5, 6, 9}));
  EXPECT_TRUE(constant_past(32, 16, {5, 6, 9}));
  EXPECT_TRUE(constant_past(16, 24, {5, 8, 9}));
}

TEST(PassShape, KnowsWhetherEachSegmentLiesOnItsRank) {
  constexpr int kRanks = 3;
  const auto has_whole_segments = [](const std::vector<Page>& pages) {
    const Pass pass{.pieces = {{.tokens = {1}, .position = 1536, .pages = pages}}};
    return PassShape::of(pass, 512, kRanks).has_whole_segments;
  };
  EXPECT_TRUE(has_whole_segments({5, 2, 3, 9}));
  EXPECT_FALSE(has_whole_segments({5, 1, 3, 9}));
  EXPECT_FALSE(has_whole_segments({5, 2, 3, 8}));
  EXPECT_TRUE(has_whole_segments({5, 2, 3, 9, 8}));  // The pass does not reach the last.
}

}  // namespace
}  // namespace samebits
