#include "reference/norm.hpp"

#include <fmt/core.h>

#include "ops/rowwise/norm/op.hpp"
#include "samebits/norm.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

constexpr float kEpsilon = 1e-5F;

Tensor norm_of(const TensorView& x, const TensorView& weight, DType dtype = DType::f32) {
  Tensor out = poisoned(dtype, x.shape);
  run(RmsNorm{.x = x, .weight = weight, .out = out, .epsilon = kEpsilon});
  return out;
}

// Heads [first, first + count) of a [tokens, heads, head_size] buffer.
TensorView heads_of(const Tensor& buffer, std::int64_t first, std::int64_t count) {
  return buffer.view().slice(1, first, count);
}

TEST(RmsNorm, FollowsReference) {
  // The sum has at most 8 + 11 + 2 roundings, which the root halves, and 4 follow it.
  constexpr double kBound = 15 * kF32Roundoff;
  for (const std::int64_t width : {1, 7, 128, 577, 4096, 16384}) {
    for (const DType dtype : kFloatDTypes) {
      const Tensor x = random_tensor(dtype, {3, width}, 1, 0.01F);
      const Tensor weight = random_tensor(dtype, {width}, 2);
      const Tensor out = norm_of(x, weight);
      EXPECT_LE(worst_relative_error(values_of(out),
                                     reference::rms_norm(values_of(x), values_of(weight), width, kEpsilon)),
                kBound)
          << width;
      EXPECT_TRUE(same_bits(norm_of(x, weight, dtype), converted(out, dtype)));
    }
  }
}

// The documented order, written as a recursion.
float sum_of_squares(const float* x, int count, int span) {
  if (span > 8) {
    const int half = span / 2;
    return sum_of_squares(x, std::min(count, half), half) +
           (count > half ? sum_of_squares(x + half, count - half, half) : 0);
  }
  float sum = 0;
  for (int i = 0; i < count; ++i) sum = std::fma(x[i], x[i], sum);
  return sum;
}

TEST(RmsNorm, EveryRowHasTheDocumentedOrder) {
  constexpr int kWidth = 901;
  const Tensor x = random_tensor(DType::f32, {64, kWidth}, 3);
  const Tensor weight = random_tensor(DType::f32, {kWidth}, 4);
  const Tensor expected(DType::f32, x.view().shape);
  for (int first = 0; first < 64 * kWidth; first += kWidth) {
    const float* row = x.as<float>() + first;
    const float inverse = 1 / std::sqrt(sum_of_squares(row, kWidth, 1024) / kWidth + kEpsilon);
    for (int i = 0; i < kWidth; ++i) set_value(expected, first + i, row[i] * inverse * weight.as<float>()[i]);
  }
  EXPECT_TRUE(same_bits(norm_of(x, weight), expected));
}

TEST(RmsNorm, AddsTheDeltaInPlaceFirst) {
  for (const DType dtype : kFloatDTypes) {
    const Tensor x = random_tensor(DType::f32, {3, 100}, 5);
    const Tensor delta = random_tensor(dtype, {3, 100}, 6);
    const Tensor weight = random_tensor(DType::bf16, {100}, 7);
    const Tensor sum = converted(delta, DType::f32);
    for (int i = 0; i < 300; ++i) sum.as<float>()[i] += x.as<float>()[i];
    run(RmsNorm{x, weight, delta, delta, kEpsilon});
    EXPECT_TRUE(same_bits(x, sum));
    EXPECT_TRUE(same_bits(delta, norm_of(sum, weight, dtype)));
  }
}

TEST(RmsNorm, NormalizesHeadsOfAFusedBufferInPlace) {
  const Tensor before = random_tensor(DType::bf16, {4, 5, 64}, 8);
  const Tensor qkv = Tensor::copy_of(before, Device::cpu());
  const Tensor weight = random_tensor(DType::bf16, {3, 64}, 9);
  run(RmsNorm{.x = heads_of(qkv, 1, 3), .weight = weight, .out = heads_of(qkv, 1, 3), .epsilon = kEpsilon});
  for (const int head : {0, 4}) EXPECT_TRUE(same_bits(heads_of(qkv, head, 1), heads_of(before, head, 1)));
  for (const int head : {1, 2, 3}) {
    const TensorView own_weight = weight.view().slice(0, head - 1, 1).reshape({64});
    EXPECT_TRUE(
        same_bits(heads_of(qkv, head, 1), norm_of(heads_of(before, head, 1), own_weight, DType::bf16)));
  }
}

TEST(RmsNorm, NanAndInfinityStayInTheirRows) {
  const Tensor x = from_values(DType::f32, {3, 2}, {-kNan, 1, kInfinity, 1, 0, 0});
  EXPECT_TRUE(same_bits(norm_of(x, from_values(DType::f32, {2}, {1, 1})),
                        from_values(DType::f32, {3, 2}, {kNan, kNan, kNan, 0, 0, 0})));
}

TEST(RmsNorm, TakesNoRowsAndRefusesBadArguments) {
  const Tensor x(DType::bf16, {4, 8});
  const Tensor other(DType::bf16, {4, 8});
  const Tensor weight(DType::f32, {8});
  EXPECT_NO_THROW(norm_of(Tensor(DType::f32, {0, 2, 8}), weight));
  EXPECT_TRUE(refuses([&] { norm_of(x, Tensor(DType::f32, {7})); }, "weight must have shape [8]"));
  EXPECT_TRUE(refuses([&] { norm_of(Tensor(DType::f32, {1, 16385}), weight); }, "limit of 16384"));
  EXPECT_TRUE(refuses([&] { run(RmsNorm{x, weight, other, other}); }, "x must be f32 to take a delta"));
  EXPECT_TRUE(refuses([&] { run(RmsNorm{x, weight, other, {}, kNan}); }, "epsilon"));
  EXPECT_TRUE(refuses(
      [&] {
        run(RmsNorm{x.view().slice(0, 0, 3), weight, x.view().slice(0, 1, 3)});
      },
      "out must not overlap x"));
  TensorView crowded = x.view().reshape({2, 2, 8});
  crowded.strides[0] = 8;
  EXPECT_TRUE(refuses([&] { norm_of(crowded, weight); }, "rows that do not overlap"));
}

TEST(RmsNormGpu, VariantsMatchTwinOnHeadsInPlace) {
  SKIP_WITHOUT_GPU();
  std::set<std::string_view> ran;
  for (const DType dtype : kFloatDTypes) {
    for (const Dims& weight_shape : {Dims{128}, Dims{3, 128}}) {
      SCOPED_TRACE(fmt::format("{}, weight {}", to_string(dtype), to_string(weight_shape)));
      expect_kernels_match_twin(
          {random_tensor(dtype, {23, 5, 128}, 13), random_tensor(DType::bf16, weight_shape, 14)},
          [](const Buffers& b) {
            return RmsNorm{heads_of(b[0], 1, 3), b[1], heads_of(b[0], 1, 3)};
          },
          ran);
    }
  }
  const auto takes_heads = [](const auto& kernel) { return !kernel.name.starts_with("residual"); };
  EXPECT_EQ(std::ssize(ran), std::ranges::count_if(rms_norm_kernels(), takes_heads));
}

}  // namespace
}  // namespace samebits::testing
