#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "numerics/tensor_core.hpp"
#include "ops/gemm/exl3/layer.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "reference/exl3.hpp"
#include "support/on_device.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

constexpr double kTolerance = 1e-3;

// Each test runs on the twin, and again on every GPU variant.
class Exl3Layers : public OnDevice {
 protected:
  static double error(const Exl3Layer& layer, const TensorView& x, std::int64_t outputs) {
    return relative_error(values_of(layer.apply(device(), x, outputs)), layer.exact(x, outputs));
  }
};

INSTANTIATE_TEST_SUITE_P(Exl3Twin, Exl3Layers, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(Exl3Gpu, Exl3Layers, ::testing::Values(true));

TEST_P(Exl3Layers, AreCloseToFloat64AndToExllamav3) {
  const TensorFile file(data_path("exl3/linear.safetensors"));
  for (int index = 0; index < 8; ++index) {
    const std::string name = fmt::format("c{}", index);
    const Exl3Layer layer = Exl3Layer::stored(file, name);
    const TensorView& x = file.at(name + ".x");
    const TensorView& y = file.at(name + ".y");
    for (const DType dtype : {DType::f32, DType::f16}) {
      const std::vector<double> got = values_of(layer.apply(device(), x, y.shape[1], dtype));
      EXPECT_LT(relative_error(got, layer.exact(x, y.shape[1])), kTolerance) << name;
      EXPECT_LT(relative_error(got, values_of(y)), 2 * kTolerance) << name;
    }
  }
}

TEST_P(Exl3Layers, TakeEveryWidthAndCodebook) {
  const Tensor x = random_tensor(DType::bf16, {3, 640}, 3);
  for (const double bits : {1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 7.0, 8.0}) {
    for (const auto& [name, codebook] : kExl3Codebooks) {
      if (bits != std::floor(bits) && codebook != Exl3Codebook::mul1) continue;
      EXPECT_LT(error(Exl3Layer::random(640, 128, bits, codebook), x, 128), kTolerance)
          << bits << " " << name;
    }
  }
}

// Two million random weights meet all 65,536 states, and one wrong last bit among them shows in f32.
TEST_P(Exl3Layers, DecodeEveryStateAlike) {
  const Tensor x = random_tensor(DType::f32, {1, 512}, 3);
  for (const auto& [name, codebook] : kExl3Codebooks)
    EXPECT_LT(error(Exl3Layer::random(512, 4096, 4, codebook), x, 4096), kTolerance) << name;
}

TEST_P(Exl3Layers, TakeATrellisWhoseRowsAreOne) {
  const Exl3Layer layer = Exl3Layer::random(256, 256, 3, Exl3Codebook::mul1);
  const Exl3Layer there = layer.on(device());
  const Tensor x = random_tensor(DType::f16, {5, 256}, 3);
  const Tensor expected(DType::f32, {5, 256});
  const Tensor input(DType::f16, {5, 256}, device());
  const Tensor out(DType::f32, {5, 256}, device());
  copy(x, input);
  Exl3Linear op = there.op(input, out);
  op.trellis.strides[0] = 0;
  for (int row = 1; row < 16; ++row)
    copy(layer.trellis.view().slice(0, 0, 1), layer.trellis.view().slice(0, row, 1));
  run(layer.op(x, expected));
  for (const std::string_view variant : variants(op)) {
    fill_bytes(out, 0xFF);
    run_now(op, {.variant = variant});
    EXPECT_TRUE(same_bits(out, expected)) << variant;
  }
}

TEST_P(Exl3Layers, NeedTheirExponentForTinyAndHugeInputs) {
  for (const auto& [suh, deviation] : {std::pair(0x1p-12F, 0x1p-8F), std::pair(0x1p8F, 0x1p11F)}) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      SCOPED_TRACE(fmt::format("{} inputs near {}", to_string(dtype), deviation));
      Exl3Layer layer = Exl3Layer::random(256, 128, 4, Exl3Codebook::mcg, suh);
      const Tensor x = random_tensor(dtype, {4, 256}, 3, deviation);
      EXPECT_LT(error(layer, x, 128), kTolerance);
      layer.input_exponent = 0;
      EXPECT_FALSE(error(layer, x, 128) < 10 * kTolerance);
    }
  }
}

TEST_P(Exl3Layers, PadInputsWithZerosAndDropExtraOutputs) {
  Exl3Layer layer = Exl3Layer::random(256, 384, 3, Exl3Codebook::mul1);
  layer.bias = random_tensor(DType::f16, {384}, 4);
  for (const auto& [inputs, outputs] : {std::pair(129, 383), std::pair(255, 257), std::pair(200, 264)}) {
    const Tensor x = random_tensor(DType::f16, {5, inputs}, 3);
    const Tensor padded(DType::f16, {5, 256});
    fill_bytes(padded, 0);
    copy(x, padded.view().slice(1, 0, inputs));
    EXPECT_TRUE(same_bits(layer.apply(device(), x, outputs),
                          layer.apply(device(), padded, 384).view().slice(1, 0, outputs)));
    EXPECT_LT(error(layer, x, outputs), kTolerance);
  }
}

TEST_P(Exl3Layers, TakeColumnRangesOfWeightsInputsAndOutputs) {
  Exl3Layer layer = Exl3Layer::random(256, 512, 3, Exl3Codebook::three_inst);
  layer.bias = random_tensor(DType::bf16, {512}, 4);
  const Tensor x = random_tensor(DType::bf16, {5, 250}, 3);
  const Tensor expected = poisoned(DType::bf16, {5, 257});
  copy(layer.apply(device(), x, 512, DType::bf16).view().slice(1, 128, 251),
       expected.view().slice(1, 3, 251));

  const Exl3Layer there = layer.on(device());
  const Tensor input = poisoned(DType::bf16, {5, 259}, device());
  copy(x, input.view().slice(1, 1, 250));
  const Tensor out(DType::bf16, {5, 257}, device());
  Exl3Linear op = there.op(input.view().slice(1, 1, 250), out.view().slice(1, 3, 251));
  op.trellis = op.trellis.slice(1, 8, 16);
  op.svh = op.svh.slice(0, 128, 256);
  op.bias = op.bias.value_or(TensorView{}).slice(0, 128, 256);
  for (const std::string_view variant : variants(op)) {
    fill_bytes(out, 0xFF);
    run_now(op, {.variant = variant});
    EXPECT_TRUE(same_bits(out, expected)) << variant;
  }
}

TEST_P(Exl3Layers, GiveARowItsOwnBitsBesideNansAndInfinities) {
  const Exl3Layer layer = Exl3Layer::random(384, 256, 4, Exl3Codebook::mul1);
  const Tensor x = random_tensor(DType::f32, {131, 384}, 3);
  set_value(x, 1 * 384 + 7, kNan);
  set_value(x, 129 * 384 + 383, kInfinity);
  const Tensor out = layer.apply(device(), x, 256);
  for (const std::int64_t row : {0, 1, 2, 127, 128, 129, 130}) {
    const TensorView got = out.view().slice(0, row, 1);
    EXPECT_TRUE(same_bits(got, layer.apply(device(), x.view().slice(0, row, 1), 256))) << row;
    const auto nans = std::ranges::count_if(values_of(got), [](double value) { return std::isnan(value); });
    EXPECT_EQ(nans, row == 1 || row == 129 ? 256 : 0) << row;
  }
}

void butterflies(std::vector<float>& values) {
  for (std::size_t stride = 1; stride < 128; stride *= 2) {
    const std::vector<float> old = values;
    for (std::size_t i = 0; i < old.size(); ++i) {
      values[i] = (i & stride) == 0 ? old[i] + old[i + stride] : old[i - stride] - old[i];
    }
  }
}

// docs/orders/exl3.md for one row, a step at a time.
std::vector<float> documented_order(const Exl3Layer& layer, const TensorView& x) {
  const std::vector<double> q = reference::exl3_decode(layer.trellis, layer.codebook);
  const auto depth = static_cast<int>(x.elements());
  const int segment = ceil_div(depth / 64, exl3::kMaxSegments) * 64;
  const float scale = std::sqrt(1.0F / 128);
  std::vector<float> u(depth);
  for (int k = 0; k < depth; ++k) u[k] = x.as<float>()[k] * widen(layer.suh.as<F16>()[k]);
  butterflies(u);

  std::vector<float> total(q.size() / depth);
  for (std::size_t n = 0; n < total.size(); ++n) {
    for (int first = 0; first < depth; first += segment) {
      float sum = 0;
      for (int step = first / 16; step < std::min(first + segment, depth) / 16; ++step) {
        std::vector<F16> a;
        std::vector<F16> b;
        for (int k = step / 4 * 64; k < step / 4 * 64 + 64; ++k) {
          if (k % 8 / 2 != step % 4) continue;
          a.push_back(narrow<F16>(u[k] * std::ldexp(scale, layer.input_exponent)));
          b.push_back(narrow<F16>(static_cast<float>(q[k * total.size() + n])));
        }
        sum = tensor_core::step(sum, a.data(), b.data());
      }
      total[n] = first == 0 ? sum : total[n] + sum;
    }
  }
  butterflies(total);
  for (std::size_t n = 0; n < total.size(); ++n) {
    const float v = total[n] * std::ldexp(scale, -layer.input_exponent);
    const float svh = widen(layer.svh.as<F16>()[n]);
    total[n] = layer.bias ? std::fma(v, svh, layer.bias->as<float>()[n]) : v * svh;
  }
  return total;
}

TEST_P(Exl3Layers, FollowTheDocumentedOrder) {
  for (const std::int64_t depth : {128, 384, 896, 2688}) {
    Exl3Layer layer = Exl3Layer::random(depth, 128, 4, Exl3Codebook::mcg);
    if (depth > 384) layer.bias = random_tensor(DType::f32, {128}, 4);
    const Tensor x = random_tensor(DType::f32, {1, depth}, 3);
    EXPECT_TRUE(same_bits(layer.apply(device(), x, 128),
                          from_values(DType::f32, {1, 128}, documented_order(layer, x))))
        << depth;
  }
}

TEST(Exl3Linear, NeedsOnlyElementAlignmentOnTheCpu) {
  const Exl3Layer layer = Exl3Layer::random(128, 128, 5, Exl3Codebook::mcg);
  const TensorView& trellis = layer.trellis;
  const Tensor buffer(DType::i16, {trellis.elements() + 1});
  const Tensor x = random_tensor(DType::f16, {2, 3, 128}, 3);
  const Tensor out = poisoned(DType::f32, {2, 3, 128});
  Exl3Linear op = layer.op(x, out);
  op.trellis = buffer.view().slice(0, 1, trellis.elements()).reshape(trellis.shape);
  copy(trellis, op.trellis);
  run(op);
  EXPECT_TRUE(
      same_bits(out.view().reshape({6, 128}), layer.apply(Device::cpu(), x.view().reshape({6, 128}), 128)));
}

TEST(Exl3Linear, TakesNoRows) {
  const Exl3Layer layer = Exl3Layer::random(128, 128, 2, Exl3Codebook::mcg);
  EXPECT_EQ(run(layer.op(Tensor(DType::f16, {0, 128}), Tensor(DType::f16, {0, 128}))).workspace_bytes, 0);
}

TEST(Exl3Scales, TheExponentComesFromTheLargestFiniteScale) {
  const auto exponent = [](const std::vector<float>& suh) {
    return exl3_input_exponent(from_values(DType::f16, {std::ssize(suh)}, suh));
  };
  EXPECT_EQ(exponent({0.25F, -0.5F}), 0);
  EXPECT_EQ(exponent({1.0F, 0.999F}), -1);
  EXPECT_EQ(exponent({kNan, 0.02F, -kInfinity}), 5);
  EXPECT_EQ(exponent({0x1p-24F}), 23);
  EXPECT_EQ(exponent({65504.0F}), -16);
  EXPECT_EQ(exponent({0.0F, kNan}), 0);
}

TEST(Exl3Scales, ASetBitIsANegativeSign) {
  const std::array<std::uint16_t, 2> words{0x8001, 0x0004};
  std::vector<double> expected(32, 1);
  expected[0] = expected[15] = expected[18] = -1;
  EXPECT_EQ(values_of(exl3_unpack_signs(TensorView::packed(words.data(), DType::i16, {2}))), expected);
}

}  // namespace
}  // namespace samebits::testing
