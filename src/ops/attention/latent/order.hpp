// The bytes of latent attention's rows. See docs/orders/latent.md.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/cache_formats.hpp"
#include "samebits/latent_attention.hpp"

namespace samebits::latent {

enum class RowFormat : std::uint8_t { plain, fp8, nvfp4 };

struct Fp8Row {
  static constexpr int kGroup = 128;

  std::byte codes[kLatentSize];
  float scales[kLatentSize / kGroup];
  std::uint16_t rotary[kLatentRotarySize];
};
static_assert(sizeof(Fp8Row) == kFp8LatentBytes);

struct Nvfp4Row {
  std::uint8_t codes[kLatentSize / 2];  // The even column is the low nibble.
  E4m3 scales[kLatentSize / attention::kNvfp4Group];
  std::uint32_t zero;
  float token_scale;
  std::uint32_t zeros[2];
  std::uint16_t rotary[kLatentRotarySize];
};
static_assert(sizeof(Nvfp4Row) == kNvfp4LatentBytes);

// The rotary values end a row in every format, if it has any, and keep their 16 bits.
SAMEBITS_HD constexpr std::size_t rotary_offset(RowFormat format) {
  if (format == RowFormat::plain) return kLatentSize * sizeof(std::uint16_t);
  return format == RowFormat::fp8 ? offsetof(Fp8Row, rotary) : offsetof(Nvfp4Row, rotary);
}

}  // namespace samebits::latent
