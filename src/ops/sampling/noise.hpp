// The sampler's noise, for the twin and the kernels alike. See docs/orders/sampling.md.
#pragma once

#include <array>
#include <cstdint>

#include "core/portable.hpp"
#include "numerics/elementary.hpp"

namespace samebits::sampling {

using PhiloxWords = std::array<std::uint32_t, 4>;

// Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
SAMEBITS_HD PhiloxWords philox(PhiloxWords counter, std::uint64_t key) {
  auto low_key = static_cast<std::uint32_t>(key);
  auto high_key = static_cast<std::uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t left = std::uint64_t{0xD2511F53} * counter[0];
    const std::uint64_t right = std::uint64_t{0xCD9E8D57} * counter[2];
    counter = {
        static_cast<std::uint32_t>(right >> 32) ^ counter[1] ^ low_key, static_cast<std::uint32_t>(right),
        static_cast<std::uint32_t>(left >> 32) ^ counter[3] ^ high_key, static_cast<std::uint32_t>(left)};
    low_key += 0x9E3779B9;
    high_key += 0xBB67AE85;
  }
  return counter;
}

inline constexpr int kCoarseBits = 16;
inline constexpr int kOctetTokens = 8;

// The leading bits of eight neighbouring tokens' noise. They rule out nearly every token of a row.
struct CoarseNoise {
  PhiloxWords words;

  [[nodiscard]] SAMEBITS_HD std::uint32_t of(int slot) const {
    // Indexing by a variable would move the words out of a GPU's registers.
    const std::uint32_t pair = slot < 4 ? (slot < 2 ? words[0] : words[1]) : (slot < 6 ? words[2] : words[3]);
    return slot % 2 == 0 ? pair & 0xFFFF : pair >> kCoarseBits;
  }
};

struct Noise {
  std::uint64_t seed;
  std::uint32_t position;

  [[nodiscard]] SAMEBITS_HD CoarseNoise coarse(int octet) const {
    return {philox({static_cast<std::uint32_t>(octet), position, 0, 0}, seed)};
  }

  // Gumbel noise in base 2, from 52 bits. It lies between -5.8 and 52.5.
  [[nodiscard]] SAMEBITS_HD double gumbel(int token) const {
    const std::uint64_t leading = coarse(token / kOctetTokens).of(token % kOctetTokens);
    const PhiloxWords fine = philox({static_cast<std::uint32_t>(token), position, 1, 0}, seed);
    const std::uint64_t bits = leading << 36 | std::uint64_t{fine[0]} << 4 | fine[1] >> 28;
    const double uniform = 1 - static_cast<double>(2 * bits + 1) * 0x1p-53;  // Exact.
    return -elementary::detail::log2(-elementary::detail::log2(uniform));
  }
};

}  // namespace samebits::sampling
