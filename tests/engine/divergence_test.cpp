#include "samebits/divergence.hpp"

#include <cfenv>
#include <cmath>

#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

Tensor row_of(const std::vector<float>& logits) {
  return from_values(DType::f32, {1, std::ssize(logits)}, logits);
}

Divergence of_one_row(const std::vector<float>& reference, const std::vector<float>& logits, Token next = 0) {
  DivergenceMeter meter;
  meter.add(row_of(reference), row_of(logits), std::vector{next});
  return meter.result();
}

TEST(Divergence, GoesFromTheReferenceToTheModel) {
  const double q = 1 / (1 + std::exp(2.0));
  const Divergence figures = of_one_row({5, 5}, {-1, 1});
  EXPECT_NEAR(figures.mean, (std::log(0.5 / q) + std::log(0.5 / (1 - q))) / 2, 1e-15);
  EXPECT_NEAR(figures.reference_perplexity, 2, 1e-14);
  EXPECT_NEAR(figures.perplexity, 1 / q, 1e-14);
  EXPECT_EQ(figures.top1_agreement, 0);
}

TEST(Divergence, IsZeroForShiftedLogitsOfAnySize) {
  EXPECT_EQ(of_one_row({1, -2, 3}, {1001, 998, 1003}).mean, 0);
  EXPECT_EQ(of_one_row({3e38F, -3e38F}, {3e38F, -3e38F}).mean, 0);
}

TEST(Divergence, TakesMinusInfinityAsRuledOut) {
  EXPECT_EQ(of_one_row({0, -kInfinity}, {0, -kInfinity}).mean, 0);
  EXPECT_NEAR(of_one_row({0, -kInfinity}, {0, 0}).mean, std::log(2.0), 1e-15);
  const Divergence figures = of_one_row({0, 0}, {0, -kInfinity}, 1);
  EXPECT_EQ(figures.mean, kInfinity);
  EXPECT_EQ(figures.perplexity, kInfinity);
}

TEST(Divergence, IgnoresTheCallersRoundingMode) {
  const auto measure = [] { return of_one_row({0.1F, 0.7F, -3}, {0.3F, 0.2F, -2}); };
  const Divergence nearest = measure();
  std::fesetround(FE_UPWARD);
  const Divergence upward = measure();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(upward.mean, nearest.mean);
  EXPECT_EQ(upward.perplexity, nearest.perplexity);
}

TEST(Divergence, RefusesWhatIsNoDistribution) {
  EXPECT_TRUE(refuses([] { of_one_row({0, kNan}, {0, 0}); }, "the reference's logits at position 0"));
  EXPECT_TRUE(refuses([] { of_one_row({0, 0}, {0, kInfinity}); }, "the model's logits at position 0"));
  EXPECT_TRUE(refuses([] { of_one_row({0, 0}, {-kInfinity, -kInfinity}); }, "the model's logits"));
  EXPECT_TRUE(refuses([] { of_one_row({0, 0}, {0, 0}, 2); }, "token 2 is outside the vocabulary of 2"));
  EXPECT_TRUE(refuses([] { of_one_row({0, 0}, {0, 0, 0}); }, "logits must have shape [1, 2]"));
  EXPECT_TRUE(refuses([] { (void)DivergenceMeter().result(); }, "no positions"));
}

}  // namespace
}  // namespace samebits::testing
