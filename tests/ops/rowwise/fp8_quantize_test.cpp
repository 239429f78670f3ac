#include "reference/fp8_quantize.hpp"

#include <fmt/core.h>

#include "ops/rowwise/quantize/op.hpp"
#include "ops/rowwise/quantize/order.hpp"
#include "samebits/fp8.hpp"
#include "support/row_ops.hpp"
#include "support/tensor_file.hpp"

namespace samebits::testing {
namespace {

struct Quantized {
  Tensor q;
  Tensor scale;
};

Quantized quantize(const TensorView& x, bool ue8m0 = false) {
  Quantized out{poisoned(DType::e4m3, x.shape), poisoned(DType::f32, {x.shape[0], fp8_blocks(x.shape[1])})};
  run(Fp8Quantize{x, out.q, out.scale, ue8m0});
  return out;
}

Quantized quantize_weight(const TensorView& x, bool ue8m0 = false) {
  Quantized out{poisoned(DType::e4m3, x.shape),
                poisoned(DType::f32, {fp8_blocks(x.shape[0]), fp8_blocks(x.shape[1])})};
  run(Fp8QuantizeWeight{x, out.q, out.scale, ue8m0});
  return out;
}

// Each run of 128 values has its own magnitude, anywhere in the dtype's range.
Tensor wide_ranging(DType dtype, const Dims& shape, std::uint64_t seed) {
  const Tensor x = random_tensor(DType::f32, shape, seed);
  const int lowest = dtype == DType::f16 ? -24 : -140;
  const int span = dtype == DType::f16 ? 39 : 267;
  for (std::int64_t i = 0; i < shape.product(); ++i) {
    x.as<float>()[i] = std::ldexp(x.as<float>()[i], lowest + static_cast<int>((i / 128 * 31 + 20) % span));
  }
  return converted(x, dtype);
}

void expect_near_reference(const TensorView& x, const Quantized& got, std::size_t block_rows, bool ue8m0) {
  const std::size_t columns = x.shape[1];
  const std::vector<double> values = values_of(x);
  const auto expected = reference::fp8_quantize(values, columns, block_rows, ue8m0);
  EXPECT_LE(worst_relative_error(values_of(got.scale), expected.scale), ue8m0 ? 0 : 2 * kF32Roundoff);
  const std::vector<double> q = values_of(got.q);
  for (std::size_t i = 0; i < q.size(); ++i) {
    // A rounded scale and quotient may put a near tie on its other side.
    const double exact =
        values[i] / expected.scale[i / columns / block_rows * got.scale.view().shape[1] + i % columns / 128];
    const double slack = ue8m0 ? 0 : 6 * kF32Roundoff * std::abs(exact);
    ASSERT_LE(std::abs(q[i] - exact), std::abs(expected.q[i] - exact) + slack) << "element " << i;
  }
}

TEST(Fp8Quantize, EqualsRecordedVectors) {
  const TensorFile file(data_path("fp8/quant_m32_k1024.safetensors"));
  for (const std::string suffix : {"", "_ue8m0"}) {
    const Quantized got = quantize(file.at("x"), !suffix.empty());
    EXPECT_TRUE(same_bits(got.q, file.at("q" + suffix)));
    EXPECT_TRUE(same_bits(got.scale, file.at("scale" + suffix)));
  }
}

TEST(Fp8Quantize, FollowsReferenceOnRaggedShapes) {
  for (const DType dtype : kFloatDTypes) {
    for (const bool ue8m0 : {false, true}) {
      const Tensor x = wide_ranging(dtype, {40, 300}, 1);
      expect_near_reference(x, quantize(x, ue8m0), 1, ue8m0);
      const Tensor weight = random_tensor(dtype, {130, 300}, 2);
      expect_near_reference(weight, quantize_weight(weight, ue8m0), 128, ue8m0);
    }
  }
}

TEST(Fp8Quantize, PowerOfTwoScaleIsExactAtTheBoundary) {
  for (int exponent = -33; exponent < 119; ++exponent) {
    const float edge = std::ldexp(448.0F, exponent);
    const Tensor x = from_values(DType::f32, {2, 1}, {edge, std::nextafter(edge, kInfinity)});
    EXPECT_EQ(values_of(quantize(x, true).scale),
              (std::vector{std::ldexp(1.0, exponent), std::ldexp(2.0, exponent)}));
  }
}

TEST(Fp8Quantize, NanAndInfinityReachTheGemmInTheirOwnRow) {
  const Quantized weight = quantize_weight(random_tensor(DType::bf16, {4, 256}, 3));
  for (const float bad : {kNan, kInfinity, -kInfinity}) {
    for (const bool ue8m0 : {false, true}) {
      const Tensor x = random_tensor(DType::bf16, {2, 256}, 4);
      set_value(x, 130, bad);
      const Quantized a = quantize(x, ue8m0);
      EXPECT_EQ(bits_of(a.scale.as<float>()[1]), kNanF32);
      for (int i = 0; i < 512; ++i) ASSERT_EQ(a.q.as<E4m3>()[i].bits == kNanE4m3, i / 128 == 1) << i;
      const Tensor out(DType::f32, {2, 4});
      run_now(Fp8Gemm{a.q, a.scale, weight.q, weight.scale, out});
      for (int i = 0; i < 8; ++i) EXPECT_EQ(std::isnan(out.as<float>()[i]), i < 4) << i;
    }
  }
}

TEST(Fp8Quantize, ViewsGiveThePackedBits) {
  const Tensor buffer = random_tensor(DType::f16, {5, 333}, 5);
  const TensorView x = buffer.view().slice(1, 1, 200);
  const Quantized expected = quantize(Tensor::copy_of(x, Device::cpu()));
  const Tensor q = poisoned(DType::e4m3, {5, 211});
  const Tensor scale = poisoned(DType::f32, {5, 3});
  run(Fp8Quantize{x, q.view().slice(1, 3, 200), scale.view().slice(1, 1, 2)});
  EXPECT_TRUE(same_bits(q.view().slice(1, 3, 200), expected.q));
  EXPECT_TRUE(same_bits(scale.view().slice(1, 1, 2), expected.scale));
  EXPECT_TRUE(same_bits(q.view().slice(1, 203, 8), poisoned(DType::e4m3, {5, 8})));
}

TEST(Fp8Quantize, TakesNoRowsAndRefusesBadArguments) {
  EXPECT_NO_THROW(quantize(Tensor(DType::bf16, {0, 256})));
  const Tensor x(DType::bf16, {2, 200});
  const Tensor q(DType::e4m3, {2, 200});
  const Tensor scale(DType::f32, {2, 1});
  EXPECT_TRUE(refuses([&] { run(Fp8Quantize{x, q, scale}); }, "scale must have shape [2, 2]"));
  EXPECT_TRUE(refuses([&] { run(Fp8QuantizeWeight{x, q, scale}); }, "scale must have shape [1, 2]"));
  EXPECT_TRUE(refuses([&] { run(Fp8Quantize{x, x, scale}); }, "q must be e4m3"));
}

// Counts the bytes that differ from a true division's, for scales in [1, 2) and x within 4 ulps of a rounding
// tie. Every tie is an odd number below 32 times a power of two. Powers of two change no rounding, and an x
// further from a tie is decided by the quotient's error bound.
std::int64_t quotient_misses(std::uint32_t mantissa_step) {
  std::int64_t misses = 0;
  for (std::uint32_t from_top = 0; from_top < 1U << 23; from_top += mantissa_step) {
    const float scale = float_from_bits(0x3FFFFFFF - from_top);
    const float reciprocal = 1.0F / scale;
    for (int odd = 1; odd < 32; odd += 2) {
      const std::uint32_t tie = bits_of(static_cast<float>(odd) * 0x1p-10F * scale);
      for (std::uint32_t bits = tie - 4; bits <= tie + 4; ++bits) {
        const float x = float_from_bits(bits);
        misses += narrow<E4m3>(corrected_quotient(x, scale, reciprocal)).bits != narrow<E4m3>(x / scale).bits;
      }
    }
  }
  return misses;
}

TEST(CorrectedQuotient, RoundsLikeDivisionNearTies) { EXPECT_EQ(quotient_misses(257), 0); }
// The proof, which takes seconds.
TEST(CorrectedQuotient, DISABLED_RoundsLikeDivisionForEveryScale) { EXPECT_EQ(quotient_misses(1), 0); }

TEST(CorrectedQuotient, RoundsLikeDivisionAtTheEndsOfTheRange) {
  for (const float amax : {0.0F, 1.1e-10F, 3e-8F, 1.0F, 449.0F, 7e20F, 0x1.fffffep127F, kInfinity}) {
    for (const bool ue8m0 : {false, true}) {
      const float scale = fp8_scale(bits_of(amax), ue8m0);
      // Both zeros, the least subnormals, then small steps up to the group's largest.
      for (std::uint32_t bits = 0; bits <= bits_of(std::max(amax, 1e-10F));
           bits += std::min(bits / 64 + 1, 0x8000U)) {
        for (const float x : {float_from_bits(bits), -float_from_bits(bits)}) {
          ASSERT_EQ(narrow<E4m3>(corrected_quotient(x, scale, 1.0F / scale)).bits,
                    narrow<E4m3>(x / scale).bits)
              << x << " / " << scale;
        }
      }
    }
  }
}

TEST(Fp8QuantizeGpu, VariantsMatchTwinOnRecordedInputs) {
  SKIP_WITHOUT_GPU();
  std::set<std::string_view> ran;
  const TensorFile file(data_path("fp8/quant_m32_k1024.safetensors"));
  for (const bool ue8m0 : {false, true}) {
    expect_kernels_match_twin(
        {file.at("x"), poisoned(DType::e4m3, {32, 1024}), poisoned(DType::f32, {32, 8})},
        [&](const Buffers& b) {
          return Fp8Quantize{b[0], b[1], b[2], ue8m0};
        },
        ran);
  }
  EXPECT_EQ(ran.size(), fp8_quantize_kernels().size());
}

}  // namespace
}  // namespace samebits::testing
