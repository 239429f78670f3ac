// EXL3 trellis weights, as exllamav3's converter stores them. K and N are the padded sizes, multiples of 128.
// The width in bits is the trellis's last size over 16: 1 to 8, or 1.5, 2.5 or 3.5 with the mul1 codebook.
// A trellis may be a range of another's columns. On a GPU it must start on a 16-byte boundary.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

enum class Exl3Codebook : std::uint8_t { three_inst, mcg, mul1 };

// The matrix Q that a trellis encodes, exactly.
struct Exl3Decode {
  static constexpr std::string_view kName = "exl3_decode";

  TensorView trellis;  // [K / 16, N / 16, 16 * bits] i16
  Exl3Codebook codebook = Exl3Codebook::three_inst;
  TensorView out;  // [K, N] f16, written
};

// out = had(had(x * suh) Q) * svh + bias, where had transforms each block of 128 values.
// On a GPU it needs a workspace, which is never larger than Q in f16.
struct Exl3Linear {
  static constexpr std::string_view kName = "exl3_linear";

  TensorView x;        // [..., at most K and over K - 128] f32, bf16 or f16; extended with zeros
  TensorView trellis;  // [K / 16, N / 16, 16 * bits] i16
  TensorView suh;      // [K] f16
  TensorView svh;      // [N] f16
  Exl3Codebook codebook = Exl3Codebook::three_inst;
  // exl3_input_exponent(suh). The transformed input is held in f16 times two to this power, so it is part of
  // the bits.
  int input_exponent = 0;
  TensorView out;                  // [..., at most N and over N - 128] f32, bf16 or f16, written
  std::optional<TensorView> bias;  // [N] f32, bf16 or f16
};

// The power of two that brings the largest finite |suh| into [0.5, 1). For use on loading: `suh` is on the
// CPU.
int exl3_input_exponent(const TensorView& suh);

// suh or svh from the packed signs `su` or `sv` of older checkpoints: [n / 16] i16 to [n] f16, on the CPU.
Tensor exl3_unpack_signs(const TensorView& packed);

}  // namespace samebits
