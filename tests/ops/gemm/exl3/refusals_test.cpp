#include "ops/gemm/exl3/layer.hpp"

namespace samebits::testing {
namespace {

class Exl3Refusals : public ::testing::Test {
 protected:
  // A valid call, until `spoil` has changed it.
  ::testing::AssertionResult refused(const std::function<void(Exl3Linear&)>& spoil,
                                     const std::string& words) const {
    Exl3Linear op = layer_.op(x_, out_);
    plan(op);
    spoil(op);
    return refuses([&] { plan(op); }, words);
  }

 private:
  Exl3Layer layer_ = Exl3Layer::random(256, 256, 4, Exl3Codebook::mcg);
  Tensor x_{DType::f16, {2, 256}};
  Tensor out_{DType::f16, {2, 256}};
};

void claim_shape(TensorView& view, const Dims& shape) {
  view = TensorView::packed(view.data, view.dtype, shape);
}

TEST_F(Exl3Refusals, Trellis) {
  EXPECT_TRUE(refused([](auto& op) { op.trellis.dtype = DType::f16; }, "trellis must be i16"));
  EXPECT_TRUE(refused([](auto& op) { claim_shape(op.trellis, {16, 1024}); }, "trellis must have rank 3"));
  for (const Dims& shape : {Dims{15, 16, 64}, Dims{16, 4, 64}, Dims{0, 16, 64}, Dims{65544, 16, 64}}) {
    EXPECT_TRUE(refused([&](auto& op) { claim_shape(op.trellis, shape); }, "from 128 to 1048576"));
  }
  for (const std::int64_t record : {0, 8, 40, 63, 72, 144}) {
    EXPECT_TRUE(refused([&](auto& op) { claim_shape(op.trellis, {16, 16, record}); }, "its last size"));
  }
  EXPECT_TRUE(refused([](auto& op) { op.trellis = op.trellis.slice(2, 0, 48); }, "last two axes"));
}

TEST_F(Exl3Refusals, ScalesAndBias) {
  EXPECT_TRUE(refused([](auto& op) { op.suh.dtype = DType::bf16; }, "suh must be f16"));
  EXPECT_TRUE(refused([](auto& op) { op.svh = op.svh.slice(0, 0, 250); }, "svh must have shape [256]"));
  EXPECT_TRUE(refused([](auto& op) { op.bias = op.svh.slice(0, 0, 250); }, "bias must have shape [256]"));
  EXPECT_TRUE(refused([](auto& op) { op.input_exponent = 33; }, "from -32 to 32, not 33"));
  EXPECT_TRUE(refused([](auto& op) { op.input_exponent = -33; }, "from -32 to 32, not -33"));
  EXPECT_TRUE(refuses([] { exl3_input_exponent(Tensor(DType::f32, {4})); }, "suh must be f16"));
  EXPECT_TRUE(refuses([] { exl3_unpack_signs(Tensor(DType::f16, {4})); }, "packed must be i16"));
}

TEST_F(Exl3Refusals, Activations) {
  EXPECT_TRUE(refused([](auto& op) { op.x = op.x.slice(1, 0, 128); }, "x must have from 129 to 256 columns"));
  EXPECT_TRUE(refused([](auto& op) { claim_shape(op.out, {2, 257}); }, "out must have from 129 to 256"));
  EXPECT_TRUE(refused([](auto& op) { op.out = op.out.slice(0, 0, 1); }, "out must have shape [2, 256]"));
  EXPECT_TRUE(refused([](auto& op) { op.x.dtype = DType::e4m3; }, "x must be f32 or bf16 or f16"));
  EXPECT_TRUE(refused([](auto& op) { op.out = op.x; }, "out must not overlap x"));
  EXPECT_TRUE(refused([](auto& op) { op.trellis.data = op.out.data; }, "out must not overlap trellis"));
  EXPECT_TRUE(refused([](auto& op) { op.suh.data = op.out.data; }, "out must not overlap suh"));
  EXPECT_TRUE(refused([](auto& op) { op.svh.data = op.out.data; }, "out must not overlap svh"));
  EXPECT_TRUE(refused([](auto& op) { op.bias = op.out.slice(0, 0, 1).reshape({256}); }, "not overlap bias"));
}

// The checks come before anything touches the device, so these views need only claim to be there.
TEST_F(Exl3Refusals, WeightsThatKernelsCouldNotLoad) {
  const auto misaligned = [](TensorView Exl3Linear::*member) {
    return [member](Exl3Linear& op) {
      for (TensorView* view : {&op.x, &op.trellis, &op.suh, &op.svh, &op.out}) view->device = Device::cuda();
      (op.*member).data = (op.*member).as<std::byte>() + 8;
    };
  };
  EXPECT_TRUE(refused(misaligned(&Exl3Linear::trellis), "trellis must have rows aligned to 16 bytes"));
  EXPECT_TRUE(refused(misaligned(&Exl3Linear::suh), "suh must have rows aligned to 16 bytes"));
  EXPECT_TRUE(refused(misaligned(&Exl3Linear::svh), "svh must have rows aligned to 16 bytes"));
}

TEST_F(Exl3Refusals, DecodedMatrix) {
  const Tensor trellis(DType::i16, {8, 16, 40});
  const auto decode = [&](Exl3Codebook codebook, DType dtype, const Dims& shape) {
    return [=, &trellis] {
      plan(Exl3Decode{.trellis = trellis, .codebook = codebook, .out = Tensor(dtype, shape)});
    };
  };
  EXPECT_TRUE(refuses(decode(Exl3Codebook::mcg, DType::f16, {128, 256}), "with the mul1 codebook"));
  EXPECT_TRUE(refuses(decode(Exl3Codebook::mul1, DType::bf16, {128, 256}), "out must be f16"));
  EXPECT_TRUE(refuses(decode(Exl3Codebook::mul1, DType::f16, {256, 128}), "out must have shape [128, 256]"));
}

}  // namespace
}  // namespace samebits::testing
