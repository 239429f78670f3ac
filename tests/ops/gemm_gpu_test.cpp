// What the contract's cases leave out of the GEMM kernels: operands that the kernel before writes.
#include "samebits/fp8.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

TEST(GemmGpu, WaitsForWeightsThatAreNotConstant) {
  SKIP_WITHOUT_GPU();
  const auto product = [](Device device, std::string_view variant) {
    const Tensor weight = Tensor::copy_of(random_tensor(DType::bf16, {1024, 2048}, 1), device);
    const Tensor a = Tensor::copy_of(random_tensor(DType::e4m3, {4, 2048}, 2), device);
    const Tensor a_scale = Tensor::copy_of(random_tensor(DType::f32, {4, 16}, 3), device);
    const Tensor b = poisoned(DType::e4m3, {1024, 2048}, device);
    const Tensor b_scale = poisoned(DType::f32, {8, 16}, device);
    Tensor out = poisoned(DType::f32, {4, 1024}, device);
    const Fp8Gemm op{.a = a, .a_scale = a_scale, .b = b, .b_scale = b_scale, .out = out};
    run(op, {.variant = variant});  // Loads the kernel, which would hide a race below.
    run(Fp8QuantizeWeight{.weight = weight, .q = b, .scale = b_scale});
    run_now(op, {.variant = variant});
    return out;
  };
  const Tensor expected = product(Device::cpu(), "twin");
  for (const char* variant : {"split_4", "tile_64x16x2_half"}) {
    EXPECT_TRUE(same_bits(product(Device::cuda(), variant), expected)) << variant;
  }
}

}  // namespace
}  // namespace samebits::testing
