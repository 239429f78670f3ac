#include "reference/activation.hpp"

#include <fmt/core.h>

#include "ops/activation/kernels.hpp"
#include "samebits/activation.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

SwiGlu of_halves(const TensorView& both, const TensorView& out) {
  const std::int64_t width = both.shape[1] / 2;
  return {both.slice(1, 0, width), both.slice(1, width, width), out.slice(1, 0, width)};
}

TEST(SwiGlu, FollowsReferenceAndRoundsOnceInPlace) {
  for (const DType dtype : kFloatDTypes) {
    const Tensor both = random_tensor(dtype, {5, 602}, 1, 6.0F);
    const Tensor out = poisoned(DType::f32, {5, 301});
    const SwiGlu op = of_halves(both, out);
    run(op);
    // Three roundoffs for e^-x, and one each for the sum, the quotient and the product.
    EXPECT_LE(worst_relative_error(values_of(out), reference::swiglu(values_of(op.gate), values_of(op.up))),
              6 * kF32Roundoff);
    run(of_halves(both, both));
    EXPECT_TRUE(same_bits(op.gate, converted(out, dtype)));
  }
}

TEST(SwiGlu, HandlesExtremeGates) {
  const Tensor both =
      from_values(DType::f32, {5, 2}, {200, 2, -200, 2, kInfinity, 2, -kInfinity, 2, -kNan, 2});
  const Tensor out(DType::f32, {5, 1});
  run(of_halves(both, out));
  EXPECT_TRUE(same_bits(out, from_values(DType::f32, {5, 1}, {400, -0.0F, kInfinity, kNan, kNan})));
}

TEST(SwiGlu, TakesNoRowsAndRefusesBadArguments) {
  EXPECT_NO_THROW(run(of_halves(Tensor(DType::f32, {0, 8}), Tensor(DType::f32, {0, 4}))));
  const Tensor both(DType::f32, {2, 8});
  EXPECT_TRUE(
      refuses([&] { run(of_halves(both, both.view().slice(1, 1, 4))); }, "out must not overlap gate"));
  EXPECT_TRUE(refuses([&] { run(SwiGlu{both, Tensor(DType::f16, {2, 8}), both}); }, "up must be f32"));
}

TEST(SwiGluGpu, VariantsMatchTwin) {
  SKIP_WITHOUT_GPU();
  std::set<std::string_view> ran;
  for (const std::int64_t width : {8, 301, 1536, 4872}) {
    for (const DType dtype : kFloatDTypes) {
      SCOPED_TRACE(fmt::format("width {}, {}", width, to_string(dtype)));
      const Tensor both = random_tensor(dtype, {5, 2 * width}, 2, width == 1536 ? 50.0F : 3.0F);
      std::int64_t column = 0;
      for (const float gate : {kInfinity, -kInfinity, -kNan, -0.0F, 1e-40F}) set_value(both, column++, gate);
      expect_kernels_match_twin(
          {both, poisoned(DType::f32, {5, width + 8})},
          [](const Buffers& b) { return of_halves(b[0], b[1]); }, ran);
      expect_kernels_match_twin(
          {both}, [](const Buffers& b) { return of_halves(b[0], b[0]); }, ran);
    }
  }
  EXPECT_EQ(ran.size(), swiglu_kernels().size());
}

}  // namespace
}  // namespace samebits::testing
