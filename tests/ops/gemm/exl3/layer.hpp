// EXL3 layers for tests, and one way to run them on any device.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "samebits/exl3.hpp"
#include "support/tensor_file.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {

inline constexpr std::array<std::pair<const char*, Exl3Codebook>, 3> kExl3Codebooks{
    {{"3inst", Exl3Codebook::three_inst}, {"mcg", Exl3Codebook::mcg}, {"mul1", Exl3Codebook::mul1}}};

struct Exl3Layer {
  Tensor trellis;
  Tensor suh;
  Tensor svh;
  Exl3Codebook codebook = Exl3Codebook::mul1;
  int input_exponent = 0;
  std::optional<Tensor> bias;

  // Any bit pattern is a valid trellis.
  static Exl3Layer random(std::int64_t k, std::int64_t n, double bits, Exl3Codebook codebook,
                          float suh_deviation = 0.02F, std::uint64_t seed = 0);
  static Exl3Layer stored(const TensorFile& file, const std::string& prefix);

  [[nodiscard]] Exl3Layer on(Device device) const;
  [[nodiscard]] Exl3Linear op(const TensorView& x, const TensorView& out) const;
  // The twin's result for x [rows, inputs]. On a GPU, every variant is first checked to give those bits.
  [[nodiscard]] Tensor apply(Device device, const TensorView& x, std::int64_t outputs,
                             DType dtype = DType::f32) const;
  [[nodiscard]] std::vector<double> exact(const TensorView& x, std::int64_t outputs) const;
};

}  // namespace samebits::testing
