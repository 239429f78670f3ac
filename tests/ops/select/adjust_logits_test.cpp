#include "ops/select/adjust/op.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

Tensor numbers(const std::vector<float>& values) {
  return from_values(DType::f32, {std::ssize(values)}, values);
}

// One row of six tokens. The first four are edited.
struct Row {
  Tensor logits = numbers({3, -3, 3, 0.5F, 1, 2});
  Tensor sources = from_integers({0});
  Tensor ranges = from_integers({0, 4});
  Tensor tokens = from_integers({0, 1, 2, 3});
  Tensor counts = from_integers({0, 0, 3, -1});
  Tensor biases = numbers({0, 0, -4, 0.25F});
  Tensor penalties = numbers({2, 0.5F, 0.25F});
  Tensor mask_rows = from_integers({-1});
  Tensor masks = from_integers({0b011110});
  Tensor min_p = numbers({0});
  Tensor temperatures = numbers({1});
  Tensor out = poisoned(DType::f32, {1, 6});

  [[nodiscard]] AdjustLogits op() const {
    return {logits.view().reshape({1, 6}),
            sources,
            ranges.view().reshape({1, 2}),
            tokens,
            counts,
            biases,
            penalties.view().reshape({1, 3}),
            mask_rows,
            masks.view().reshape({1, 1}),
            min_p,
            temperatures,
            out};
  }
  [[nodiscard]] std::vector<float> adjusted() const {
    run(op());
    return {out.as<float>(), out.as<float>() + 6};
  }
};

TEST(AdjustLogits, AddsTheBiasBeforeThePenalties) {
  EXPECT_EQ(Row().adjusted(), (std::vector<float>{1.5F, -6, -3.75F, 0.75F, 1, 2}));
}

TEST(AdjustLogits, MinPIsRelativeToTheBestAllowedTokenAtTheTemperature) {
  Row row{.mask_rows = from_integers({0}), .min_p = numbers({0.7F})};
  EXPECT_EQ(row.adjusted(), (std::vector<float>{-kInfinity, -kInfinity, -kInfinity, 0.75F, 1, -kInfinity}));
  row.temperatures = numbers({0.5F});
  EXPECT_EQ(row.adjusted(),
            (std::vector<float>{-kInfinity, -kInfinity, -kInfinity, -kInfinity, 1, -kInfinity}));
}

TEST(AdjustLogits, RefusesBadArguments) {
  const Row row;
  AdjustLogits in_place = row.op();
  in_place.out = in_place.logits;
  EXPECT_TRUE(refuses([&] { run(in_place); }, "must not overlap logits"));
  EXPECT_TRUE(refuses([] { run(Row{.counts = from_integers({0})}.op()); }, "edit_counts"));
}

}  // namespace
}  // namespace samebits::testing
