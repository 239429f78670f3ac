// A bf16 linear layer in C++20, on the first GPU if there is one: a row has the same bits alone as in a
// batch, and in every variant. It needs no CUDA header.
#include <samebits/dense.hpp>
#include <samebits/error.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <iostream>
#include <random>
#include <vector>

namespace {

using samebits::Device;
using samebits::DType;
using samebits::Tensor;
using samebits::TensorView;

constexpr std::int64_t kRows = 70;
constexpr std::int64_t kOutputs = 256;
constexpr std::int64_t kInputs = 1024;
constexpr std::int64_t kWatchedRow = 37;

Tensor random_bf16(std::int64_t rows, std::mt19937& random) {
  Tensor values(DType::bf16, {rows, kInputs});
  std::normal_distribution<float> bell;
  std::generate_n(values.as<std::uint16_t>(), rows * kInputs,
                  [&] { return std::bit_cast<std::uint32_t>(bell(random)) >> 16; });
  return values;
}

// One row of x weight^T, which is computed whole. An empty `variant` lets dispatch choose.
std::vector<float> row_of_product(const TensorView& x, const TensorView& weight, std::int64_t row,
                                  std::string_view variant = {}) {
  const Tensor out(DType::f32, {x.shape[0], kOutputs}, x.device);
  const samebits::DenseGemm gemm{.a = x, .b = weight, .out = out, .bias = std::nullopt};

  // Ops never allocate: the plan says how much scratch memory to lend.
  samebits::Launch launch;
  launch.variant = variant;
  const std::size_t bytes = samebits::plan(gemm, launch).workspace_bytes;
  const Tensor workspace(DType::u8, {static_cast<std::int64_t>(bytes)}, x.device);
  launch.workspace = {workspace.as<std::byte>(), bytes};
  const samebits::Plan ran = samebits::run(gemm, launch);
  std::cout << "dense_gemm with M = " << x.shape[0] << " ran on " << to_string(ran.device) << " as "
            << ran.variant << '\n';

  std::vector<float> result(kOutputs);
  samebits::copy(out.view().slice(0, row, 1), TensorView::packed(result.data(), DType::f32, {1, kOutputs}));
  return result;
}

bool is_accurate(const std::vector<float>& row, const Tensor& x, const Tensor& weight) {
  const auto at = [](const Tensor& matrix, std::int64_t index, std::int64_t k) -> double {
    return std::bit_cast<float>(std::uint32_t{matrix.as<std::uint16_t>()[index * kInputs + k]} << 16);
  };
  for (std::int64_t n = 0; n < kOutputs; ++n) {
    double exact = 0;
    for (std::int64_t k = 0; k < kInputs; ++k) exact += at(x, kWatchedRow, k) * at(weight, n, k);
    if (!(std::abs(row[n] - exact) < 1e-3)) return false;
  }
  return true;
}

bool report(const char* claim, bool holds) {
  std::cout << claim << ": " << (holds ? "yes" : "NO") << '\n';
  return holds;
}

bool demonstrate(Device device) {
  std::mt19937 random(1);
  const Tensor host_x = random_bf16(kRows, random);
  const Tensor host_weight = random_bf16(kOutputs, random);
  const Tensor x = Tensor::copy_of(host_x, device);
  const Tensor weight = Tensor::copy_of(host_weight, device);

  const std::vector<float> alone = row_of_product(x.view().slice(0, kWatchedRow, 1), weight, 0);
  const Tensor out(DType::f32, {kRows, kOutputs}, device);
  bool same = true;
  for (const std::string_view variant :
       samebits::variants(samebits::DenseGemm{x, weight, out, std::nullopt})) {
    const std::vector<float> in_batch = row_of_product(x, weight, kWatchedRow, variant);
    same = same && std::memcmp(alone.data(), in_batch.data(), kOutputs * sizeof(float)) == 0;
  }
  return report("close to the product in float64", is_accurate(alone, host_x, host_weight)) &&
         report("the same bits alone and in the batch", same);
}

}  // namespace

int main() {
  try {
    const std::string why_not = samebits::why_unusable(Device::cuda());
    if (!why_not.empty()) std::cout << "using the CPU: " << why_not << '\n';
    return demonstrate(why_not.empty() ? Device::cuda() : Device::cpu()) ? 0 : 1;
  } catch (const samebits::Error& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
