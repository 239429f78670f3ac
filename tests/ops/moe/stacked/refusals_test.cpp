#include "ops/moe/stacked/layer.hpp"

namespace samebits::testing {
namespace {

template <class Op, class Change>
::testing::AssertionResult refuses_after(const Change& change, const std::string& words) {
  StackedMoe<Op> layer;
  change(layer.op);
  return refuses([&] { run(layer.op); }, words);
}

TEST(StackedMoeRefusals, NameTheProjectionAtFault) {
  const auto refused = [](void (*change)(Fp8Moe&), const std::string& words) {
    return refuses_after<Fp8Moe>(change, words);
  };
  EXPECT_TRUE(refused([](Fp8Moe& op) { op.gate.weight.dtype = DType::u8; }, "gate.weight must be e4m3"));
  EXPECT_TRUE(
      refused([](Fp8Moe& op) { op.up.weight.shape[0] = 4; }, "up.weight must have shape [5, 144, 208]"));
  EXPECT_TRUE(refused([](Fp8Moe& op) { op.down = op.up; }, "down.weight must have shape [5, 208, 144]"));
  EXPECT_TRUE(
      refused([](Fp8Moe& op) { op.down.weight.strides[2] = 2; }, "down.weight must be evenly spaced"));
  EXPECT_TRUE(refused([](Fp8Moe& op) { op.up.scale.reset(); }, "up.scale is missing"));
  EXPECT_TRUE(refused([](Fp8Moe& op) { op.down.scale.value().shape[2] = 1; },
                      "down.scale must have shape [5, 2, 2]"));
  EXPECT_TRUE(refused([](Fp8Moe& op) { op.gate.bias = op.down.bias; }, "gate.bias must have shape [5, 144]"));
  EXPECT_TRUE(refused([](Fp8Moe& op) { op.gate.weight.shape[1] = 0; }, "H and I must be from 1 to 1048576"));
  EXPECT_TRUE(refused([](Fp8Moe& op) { op.gate.weight.shape[0] = 0; }, "1 to 1024 experts, not 0"));
  EXPECT_TRUE(
      refused([](Fp8Moe& op) { op.down.weight.data = op.tokens.out.data; }, "must not overlap down.weight"));
}

TEST(StackedMoeRefusals, SixteenBitExpertsHaveOneDtypeAndNoScales) {
  const auto refused = [](void (*change)(DenseMoe&), const std::string& words) {
    return refuses_after<DenseMoe>(change, words);
  };
  EXPECT_TRUE(refused([](DenseMoe& op) { op.tokens.x.dtype = DType::f16; }, "x must be bf16, not f16"));
  EXPECT_TRUE(
      refused([](DenseMoe& op) { op.down.weight.dtype = DType::f16; }, "down.weight must be bf16, not f16"));
  EXPECT_TRUE(refused([](DenseMoe& op) { op.gate.scale = op.tokens.weights; },
                      "gate.scale is only for e4m3 weights"));
}

TEST(StackedMoeRefusals, AGpuNeedsWeightsOnSixteenByteBoundaries) {
  const auto odd_rows_on_gpu = [](DenseMoe& op) {
    op.tokens.captures = {};
    op.gate.weight.strides[1] += 4;
    for (TensorView* view :
         {&op.tokens.x, &op.tokens.ids, &op.tokens.weights, &op.tokens.out, &op.gate.weight})
      view->device = Device::cuda();
  };
  EXPECT_TRUE(refuses_after<DenseMoe>(odd_rows_on_gpu, "gate.weight must have rows aligned to 16 bytes"));
}

}  // namespace
}  // namespace samebits::testing
