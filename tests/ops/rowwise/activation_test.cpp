#include "reference/activation.hpp"

#include <fmt/core.h>

#include "ops/rowwise/activation/op.hpp"
#include "ops/rowwise/activation/order.hpp"
#include "samebits/activation.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

using enum Activation::Kind;

constexpr std::array kKinds{swiglu, clamped_swiglu, gelu, gelu_tanh};

SwiGlu of_halves(const TensorView& both, const TensorView& out, Activation activation = {}) {
  const std::int64_t width = both.shape[1] / 2;
  return {both.slice(1, 0, width), both.slice(1, width, width), out.slice(1, 0, width), activation};
}

TEST(Activation, EachKindKeepsItsBound) {
  for (const Activation::Kind kind : kKinds) {
    const float least = kind == swiglu ? -88.37F : kind == clamped_swiglu ? -51.9F : -kInfinity;
    double worst = 0;
    for (std::uint64_t bits = 0; bits <= 0xFFFFFFFF; bits += 2039) {
      const float gate = float_from_bits(bits);
      if (!std::isnormal(gate) || gate < least || std::abs(gate) < 1e-30F || std::abs(gate) > 1e37F) continue;
      const float up = static_cast<float>(bits % 61) * 0.3F - 9.05F;
      const double error = std::abs(activate({kind}, gate, up) - reference::activate({kind}, gate, up));
      const double bound = reference::activation_bound({kind}, gate, up);
      ASSERT_LE(error, bound) << "kind " << static_cast<int>(kind) << ", gate " << gate << ", up " << up;
      worst = std::max(worst, error / bound);
    }
    fmt::print("kind {}: {:.2f} bounds\n", static_cast<int>(kind), worst);
  }
}

TEST(Activation, KeepsNanAndOverflowVisible) {
  for (const Activation::Kind kind : kKinds) {
    EXPECT_EQ(bits_of(activate({kind}, -kNan, 2)), kNanF32);
    EXPECT_EQ(bits_of(activate({kind}, 2, -kNan)), kNanF32);
    EXPECT_EQ(bits_of(activate({kind}, -kInfinity, 2)), kNanF32);
    EXPECT_EQ(bits_of(activate({kind}, -3e38F, 2)), bits_of(-0.0F));
    EXPECT_EQ(activate({kind}, kInfinity, 2), kind == clamped_swiglu ? activate({kind}, 7, 2) : kInfinity);
  }
  // The gate has no lower limit.
  EXPECT_EQ(activate({clamped_swiglu, 0, 3}, -8, kInfinity), -16);
  EXPECT_EQ(activate({clamped_swiglu, 0, 3}, 8, -kInfinity), -3);
}

TEST(SwiGlu, FollowsReferenceAndRoundsOnceInPlace) {
  for (const DType dtype : kFloatDTypes) {
    const Tensor both = random_tensor(dtype, {5, 602}, 1, 6.0F);
    const Tensor out = poisoned(DType::f32, {5, 301});
    const SwiGlu op = of_halves(both, out);
    run(op);
    // Three roundoffs for e^-x, and one each for the sum, the quotient and the product.
    EXPECT_LE(
        worst_relative_error(values_of(out), reference::activate({}, values_of(op.gate), values_of(op.up))),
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
  EXPECT_TRUE(refuses([&] { run(of_halves(both, both, {Activation::Kind{5}})); }, "no activation 5"));
  EXPECT_TRUE(refuses([&] { run(of_halves(both, both, {clamped_swiglu, kNan})); }, "alpha must be finite"));
  EXPECT_TRUE(refuses([&] { run(of_halves(both, both, {clamped_swiglu, 1, 0})); }, "limit positive"));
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

TEST(SwiGluGpu, EachKindMatchesTwinOnEveryBf16Value) {
  SKIP_WITHOUT_GPU();
  constexpr std::int64_t kValues = 0x10000;
  // Each row has them all on one side, and ordinary values on the other.
  const Tensor both = random_tensor(DType::bf16, {2, 2 * kValues}, 3, 5.0F);
  for (std::int64_t i = 0; i < kValues; ++i)
    both.as<std::uint16_t>()[i] = both.as<std::uint16_t>()[3 * kValues + i] = i;
  std::set<std::string_view> ran;
  for (const Activation::Kind kind : kKinds) {
    SCOPED_TRACE(static_cast<int>(kind));
    expect_kernels_match_twin(
        {both, poisoned(DType::f32, {2, kValues})},
        [=](const Buffers& b) { return of_halves(b[0], b[1], {kind}); }, ran);
  }
  EXPECT_EQ(ran.size(), swiglu_kernels().size());
}

}  // namespace
}  // namespace samebits::testing
