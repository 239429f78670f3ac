// What the contract's cases leave out of the GEMM kernels: views, and operands that the kernel before writes.
#include <fmt/core.h>

#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

struct Shape {
  std::int64_t m, n, k;
  DType out;
  bool bias;
  std::int64_t margin;  // Columns on either side of a, b and out.
};

constexpr std::array<Shape, 9> kShapes{{{1, 576, 3884, DType::f32, false, 0},
                                        {16, 200, 3856, DType::f32, true, 16},
                                        {7, 1, 1, DType::bf16, false, 0},
                                        {33, 577, 700, DType::f16, true, 1},
                                        {64, 264, 1152, DType::bf16, false, 16},
                                        {132, 1096, 384, DType::f16, true, 16},
                                        {300, 520, 2304, DType::f32, false, 0},
                                        {777, 328, 130, DType::bf16, true, 0},
                                        {2, 130, 9000, DType::f32, false, 4}}};

// `make` builds the op from views of a, b and their scales.
template <class Make>
void expect_twins_bits(DType input, const Make& make) {
  for (const auto& [m, n, k, out_type, has_bias, margin] : kShapes) {
    std::vector<Tensor> host;
    host.push_back(random_tensor(input, {m, k + 2 * margin}, 1));
    host.push_back(random_tensor(input, {n, k + 2 * margin}, 2));
    host.push_back(random_tensor(DType::f32, {m, fp8_blocks(k)}, 3));
    host.push_back(random_tensor(DType::f32, {fp8_blocks(n), fp8_blocks(k)}, 4));
    host.push_back(random_tensor(out_type, {n}, 5));
    host.push_back(poisoned(out_type, {m, n + 2 * margin}));
    std::vector<Tensor> gpu;
    gpu.reserve(host.size());
    for (const Tensor& tensor : host) gpu.push_back(on_gpu(tensor));
    const auto op_on = [&](const std::vector<Tensor>& t) {
      auto op = make(t[0].view().slice(1, margin, k), t[1].view().slice(1, margin, k), t[2], t[3]);
      op.out = t[5].view().slice(1, margin, n);
      if (has_bias) op.bias = t[4].view();
      return op;
    };
    run(op_on(host));
    auto op = op_on(gpu);
    for (const std::string_view variant : variants(op)) {
      for (const int max_sms : {0, 9}) {
        op.constant_weights = max_sms == 0;
        fill_bytes(gpu[5], 0xFF);
        run_now(op, {.variant = variant, .max_sms = max_sms});
        EXPECT_TRUE(same_bits(gpu[5], host[5]))
            << fmt::format("{} {}x{}x{} on {} SMs", variant, m, n, k, max_sms);
      }
    }
  }
}

TEST(GemmGpu, Fp8VariantsGiveTheTwinsBitsOnViews) {
  SKIP_WITHOUT_GPU();
  expect_twins_bits(DType::e4m3, [](TensorView a, TensorView b, TensorView a_scale, TensorView b_scale) {
    return Fp8Gemm{.a = a, .a_scale = a_scale, .b = b, .b_scale = b_scale};
  });
}

TEST(GemmGpu, DenseVariantsGiveTheTwinsBitsOnViews) {
  SKIP_WITHOUT_GPU();
  for (const DType input : {DType::bf16, DType::f16}) {
    expect_twins_bits(input, [](TensorView a, TensorView b, auto&&...) { return DenseGemm{.a = a, .b = b}; });
  }
}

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
  for (const char* variant : {"split_4", "tile_64x16x2"}) {
    EXPECT_TRUE(same_bits(product(Device::cuda(), variant), expected)) << variant;
  }
}

}  // namespace
}  // namespace samebits::testing
