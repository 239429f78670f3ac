#include "reference/sampling.hpp"

#include "ops/sampling/kernels.hpp"
#include "samebits/sampling.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

constexpr std::int64_t kHardRows = 8;

std::int32_t choice_of(const std::vector<float>& logits) {
  const Tensor id = poisoned(DType::i32, {1});
  run(GreedyChoice{from_values(DType::f32, {1, static_cast<std::int64_t>(logits.size())}, logits), id});
  return *id.as<std::int32_t>();
}

// Rows with crowded ties, signed zeros, NaN, infinities, and the winner at the end.
Tensor hard_logits(std::int64_t width) {
  Tensor logits = random_tensor(DType::f32, {kHardRows, width}, 1);
  for (std::int64_t i = 0; i < width; ++i) {
    const float x = logits.as<float>()[i];
    const std::array<float, kHardRows> column{x,
                                              std::round(x),
                                              x < 2.5F ? -1 : (i % 3 == 0 ? 0.0F : -0.0F),
                                              x < 2.5F ? kNan : -kInfinity,
                                              -kNan,
                                              x < 2.5F ? -kNan : kInfinity,
                                              x - 10,
                                              static_cast<float>(i)};
    for (std::int64_t row = 0; row < kHardRows; ++row) logits.as<float>()[row * width + i] = column.at(row);
  }
  return logits;
}

TEST(GreedyChoice, FollowsTheSelectionRule) {
  EXPECT_EQ(choice_of({1, 3, 3, 2}), 1);
  EXPECT_EQ(choice_of({-1, -0.0F, 0.0F}), 1);
  EXPECT_EQ(choice_of({kNan, -kInfinity, -kInfinity}), 1);
  EXPECT_EQ(choice_of({1, kNan, kInfinity}), 2);
  EXPECT_EQ(choice_of({kNan, kNan}), 0);
}

TEST(GreedyChoice, EqualsReference) {
  const Tensor buffer = hard_logits(5003);
  const TensorView logits = buffer.view().slice(1, 1, 5000);
  const Tensor ids = poisoned(DType::i32, {kHardRows});
  run(GreedyChoice{logits, ids});
  for (std::int64_t row = 0; row < kHardRows; ++row) {
    EXPECT_EQ(ids.as<std::int32_t>()[row], reference::greedy_choice(values_of(logits.slice(0, row, 1))))
        << row;
  }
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

TEST(GreedyChoiceGpu, VariantsMatchTwin) {
  SKIP_WITHOUT_GPU();
  std::set<std::string_view> ran;
  for (const std::int64_t width : {1, 33, 1025, 151936, 170001}) {
    SCOPED_TRACE(width);
    expect_kernels_match_twin(
        {hard_logits(width + 1), poisoned(DType::i32, {kHardRows})},
        [&](const Buffers& b) {
          return GreedyChoice{b[0].view().slice(1, 0, width), b[1]};
        },
        ran);
  }
  EXPECT_EQ(ran.size(), greedy_choice_kernels().size());
}

}  // namespace
}  // namespace samebits::testing
