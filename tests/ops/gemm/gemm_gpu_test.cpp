// What the contract's cases leave out of the GEMM kernels: operands that the kernel before writes, and the
// order of the portable FP8 kernels, which have no twin.
#include <algorithm>
#include <array>
#include <cmath>

#include "numerics/formats.hpp"
#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"
#include "samebits/hardware.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

TEST(GemmGpu, WaitsForWeightsThatAreNotConstant) {
  SKIP_WITHOUT_GPU();
  if (kernel_set(Device::cuda()) != KernelSet::hopper) GTEST_SKIP() << "only Hopper's kernels start early";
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

// Each row goes through all finite codes. The first row also has one NaN code, and the last the other.
Tensor all_codes(std::int64_t rows, std::int64_t depth, int stride) {
  Tensor codes(DType::e4m3, {rows, depth});
  for (std::int64_t i = 0; i < rows * depth; ++i) {
    const auto code = static_cast<std::uint8_t>(i % depth * stride + i / depth);
    codes.as<std::uint8_t>()[i] = (code & kNanE4m3) == kNanE4m3 ? 0 : code;
  }
  codes.as<std::uint8_t>()[5] = 0x7F;
  codes.as<std::uint8_t>()[rows * depth - 2] = 0xFF;
  return codes;
}

// One block of K in f16 on the GPU, with each value in its place of a step.
Tensor widened_block(const TensorView& codes, std::int64_t block) {
  const std::int64_t depth = codes.shape[1];
  std::vector<float> values(codes.shape[0] * kFp8Block);
  for (std::int64_t row = 0; row < codes.shape[0]; ++row) {
    for (std::int64_t k = 0; k < std::min(kFp8Block, depth - block * kFp8Block); ++k) {
      const std::int64_t place = k / 16 * 16 + k / 2 % 2 * 8 + k / 4 % 4 * 2 + k % 2;
      values[row * kFp8Block + place] = widen(codes.as<E4m3>()[row * depth + block * kFp8Block + k]);
    }
  }
  return on_gpu(from_values(DType::f16, {codes.shape[0], kFp8Block}, values));
}

class PortableGemmGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    forces_ = kernel_set(Device::cuda()) == KernelSet::hopper;
    if (forces_) force_portable_kernels(true);
  }
  void TearDown() override {
    if (forces_) force_portable_kernels(false);
  }

 private:
  bool forces_ = false;
};

TEST_F(PortableGemmGpu, Fp8IsAnF16GemmOfEachBlockAndThenAnFma) {
  constexpr std::int64_t kRows = 70;
  constexpr std::int64_t kColumns = 137;
  constexpr std::int64_t kDepth = 700;
  const std::int64_t blocks = fp8_blocks(kDepth);
  const Tensor a = all_codes(kRows, kDepth, 37);
  const Tensor b = all_codes(kColumns, kDepth, 101);
  const Tensor a_scale = random_tensor(DType::f32, {kRows, blocks}, 1);
  const Tensor b_scale = random_tensor(DType::f32, {fp8_blocks(kColumns), blocks}, 2);
  const Tensor out = poisoned(DType::f32, {kRows, kColumns}, Device::cuda());

  std::vector<float> sums(kRows * kColumns);
  for (std::int64_t block = 0; block < blocks; ++block) {
    run_now(DenseGemm{widened_block(a, block), widened_block(b, block), out});
    const std::vector<double> partial = values_of(out);
    for (std::int64_t i = 0; i < kRows * kColumns; ++i) {
      const float scale = a_scale.as<float>()[i / kColumns * blocks + block] *
                          b_scale.as<float>()[i % kColumns / kFp8Block * blocks + block];
      sums[i] = narrow<float>(std::fma(scale, static_cast<float>(partial[i]), sums[i]));
    }
  }
  ASSERT_EQ(std::ranges::count_if(sums, is_nan), 2 * (kRows + kColumns) - 4);

  const std::array inputs{on_gpu(a), on_gpu(a_scale), on_gpu(b), on_gpu(b_scale)};
  const Fp8Gemm op{inputs[0], inputs[1], inputs[2], inputs[3], out};
  ASSERT_FALSE(variants(op).empty());
  for (const std::string_view variant : variants(op)) {
    fill_bytes(out, contract::kPoison);
    run_now(op, {.variant = variant});
    EXPECT_TRUE(same_bits(out, from_values(DType::f32, {kRows, kColumns}, sums))) << variant;
  }
}

}  // namespace
}  // namespace samebits::testing
