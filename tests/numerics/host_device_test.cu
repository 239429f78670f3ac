// The conversions and elementary functions give the same bits on the host and the device.
#include <array>
#include <bit>

#include "numerics/elementary.hpp"
#include "numerics/formats.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

constexpr std::array kNames{"widen f16",  "widen bf16",  "widen e4m3",  "widen e8m0",  "narrow f32",
                            "narrow f16", "narrow bf16", "narrow e4m3", "pair of f16", "pair of bf16",
                            "exp2",       "exp",         "sigmoid",     "silu",        "pow",
                            "sin",        "cos"};
constexpr int kResults = kNames.size();
using Results = std::array<std::uint64_t, kResults>;

// Under every high half go the low halves that make ties and near ties in the narrow formats.
constexpr std::array<std::uint32_t, 12> kLowHalves{0,      1,      0x0FFF, 0x1000, 0x1001, 0x3000,
                                                   0x4000, 0x7FFF, 0x8000, 0x8001, 0xB6D3, 0xFFFF};
constexpr int kInputs = 0x10000 * kLowHalves.size();
constexpr int kThreads = 256;

template <class Half>
SAMEBITS_HD std::uint32_t pair_bits(float low, float high) {
#ifdef __CUDA_ARCH__
  return narrow_pair<Half>(low, high);
#else
  return narrow<Half>(low).bits | std::uint32_t{narrow<Half>(high).bits} << 16;
#endif
}

SAMEBITS_HD Results evaluate(std::uint32_t bits) {
  const float x = float_from_bits(bits);
  const auto half = static_cast<std::uint16_t>(bits >> 16);
  const auto byte = static_cast<std::uint8_t>(half);
  const elementary::SinCos rotation = elementary::sincos(x);
  return {bits_of(widen(F16{half})),
          bits_of(widen(Bf16{half})),
          bits_of(widen(E4m3{byte})),
          bits_of(widen(E8m0{byte})),
          bits_of(narrow<float>(x)),
          narrow<F16>(x).bits,
          narrow<Bf16>(x).bits,
          narrow<E4m3>(x).bits,
          pair_bits<F16>(x, -x),
          pair_bits<Bf16>(x, -x),
          bits_of(elementary::exp2(x)),
          bits_of(elementary::exp(x)),
          bits_of(elementary::sigmoid(x)),
          bits_of(elementary::silu(x)),
          std::bit_cast<std::uint64_t>(elementary::pow(x, byte / -256.0)),
          std::bit_cast<std::uint64_t>(rotation.sin),
          std::bit_cast<std::uint64_t>(rotation.cos)};
}

__global__ void evaluate_all(const std::uint32_t* inputs, Results* results) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  results[index] = evaluate(inputs[index]);
}

TEST(NumericsGpu, HostAndDeviceAgreeInEveryBit) {
  SKIP_WITHOUT_GPU();
  const Tensor inputs(DType::i32, {kInputs});
  auto* const bits = inputs.as<std::uint32_t>();
  for (std::uint32_t i = 0; i < kInputs; ++i) bits[i] = i << 16 | kLowHalves.at(i >> 16);
  const Tensor device_inputs = on_gpu(inputs);
  const Tensor device_results = poisoned(DType::i64, {kInputs, kResults}, Device::cuda());
  evaluate_all<<<kInputs / kThreads, kThreads>>>(device_inputs.as<std::uint32_t>(),
                                                 device_results.as<Results>());
  ASSERT_EQ(cudaGetLastError(), cudaSuccess);
  synchronize(Device::cuda());
  const Tensor results = Tensor::copy_of(device_results, Device::cpu());

  std::array<int, kResults> differing{};
  for (int i = 0; i < kInputs; ++i) {
    const Results expected = evaluate(bits[i]);
    const Results& got = results.as<Results>()[i];
    for (int j = 0; j < kResults; ++j) {
      if (got[j] == expected[j] || differing[j]++ >= 3) continue;
      ADD_FAILURE() << kNames[j] << std::hex << " on input " << bits[i] << ": device " << got[j] << ", host "
                    << expected[j];
    }
  }
  for (int j = 0; j < kResults; ++j) EXPECT_EQ(differing[j], 0) << kNames[j];
}

}  // namespace
}  // namespace samebits::testing
