#include "samebits/sampling.hpp"

#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

std::int32_t choice_of(const std::vector<float>& logits) {
  const Tensor id = poisoned(DType::i32, {1});
  run(GreedyChoice{from_values(DType::f32, {1, static_cast<std::int64_t>(logits.size())}, logits), id});
  return *id.as<std::int32_t>();
}

TEST(GreedyChoice, FollowsTheSelectionRule) {
  EXPECT_EQ(choice_of({1, 3, 3, 2}), 1);
  EXPECT_EQ(choice_of({-1, -0.0F, 0.0F}), 1);
  EXPECT_EQ(choice_of({kNan, -kInfinity, -kInfinity}), 1);
  EXPECT_EQ(choice_of({1, kNan, kInfinity}), 2);
  EXPECT_EQ(choice_of({kNan, kNan}), 0);
}

TEST(GreedyChoice, TakesNoRowsAndRefusesBadArguments) {
  EXPECT_NO_THROW(run(GreedyChoice{Tensor(DType::f32, {0, 4}), from_integers({})}));
  EXPECT_TRUE(refuses([] { choice_of({}); }, "empty vocabulary"));
  EXPECT_TRUE(refuses(
      [] {
        run(GreedyChoice{Tensor(DType::bf16, {1, 4}), from_integers({0})});
      },
      "logits must be f32"));
}

}  // namespace
}  // namespace samebits::testing
