// Reading a trellis on the CPU.
#pragma once

#include <cstdint>
#include <string_view>

#include "numerics/formats.hpp"
#include "samebits/exl3.hpp"

namespace samebits::exl3 {

inline constexpr std::int64_t kMaxSize = std::int64_t{1} << 20;  // Of K and N.

// `record` is a trellis's last size: 16 times its width in bits.
constexpr bool is_valid_record(std::int64_t record, Exl3Codebook codebook) {
  if (record % 16 == 0) return record >= 16 && record <= 128;
  return codebook == Exl3Codebook::mul1 && (record == 24 || record == 40 || record == 56);
}
inline constexpr std::string_view kValidRecords =
    "16 times a width of 1 to 8 bits, or of 1.5, 2.5 or 3.5 with the mul1 codebook";

// What a state stands for. Call it inside parallel_for.
F16 decode_state(Exl3Codebook codebook, std::uint16_t state);

// Decodes the k-block of rows from `first_k` of the 16 columns of Q from `first_n`, transposed and sorted by
// step: Q[first_k + k, first_n + n] goes to out[n * stride + place_in_k_block(k)]. Call it inside
// parallel_for.
void decode_k_block(const TensorView& trellis, Exl3Codebook codebook, std::int64_t first_k,
                    std::int64_t first_n, F16* out, std::int64_t stride);

}  // namespace samebits::exl3
