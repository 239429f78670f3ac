// Making and reading tensors, for the contract and the tests.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include "samebits/tensor.hpp"

namespace samebits::contract {

inline constexpr std::array kFloatDTypes{DType::f32, DType::bf16, DType::f16};
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr double kF32Roundoff = 0x1p-24;
// NaN in each float format and -1 in each integer. No op writes this NaN.
inline constexpr std::uint8_t kPoison = 0xFF;

// Number `index` of the SplitMix64 sequence that starts from `seed`.
constexpr std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// These take packed CPU tensors of f32, bf16, f16 or e4m3, and round each value to the dtype.
void set_value(const TensorView& view, std::int64_t index, float value);
// Bell-shaped values within 3.5 deviations of the mean, the same for a seed on every platform.
void fill_random(const TensorView& view, std::uint64_t seed, float deviation = 1.0F, float mean = 0.0F);
Tensor random_tensor(DType dtype, const Dims& shape, std::uint64_t seed, float deviation = 1.0F);
Tensor from_values(DType dtype, const Dims& shape, const std::vector<float>& values);

Tensor poisoned(DType dtype, const Dims& shape, Device device = Device::cpu());
// The elements of a float or i32 tensor on any device, in row-major order.
std::vector<double> values_of(const TensorView& view);

inline TensorView bytes_at(const void* data, std::size_t count, Device device) {
  return TensorView::packed(data, DType::u8, {static_cast<std::int64_t>(count)}, device);
}

}  // namespace samebits::contract
