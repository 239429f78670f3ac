// SHA-256's compression function for 16 messages at once, one in each lane of an AVX-512 register. One
// message is a single chain, which no library can hash as fast as a GPU makes a large batch's logits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace samebits {

inline constexpr std::size_t kSha256Lanes = 16;
inline constexpr std::size_t kSha256BlockBytes = 64;

struct Sha256Lane {
  std::array<std::uint32_t, 8> state;
  const std::byte* blocks;
};

bool has_sha256_lanes();

// Only if this CPU has them. Each state takes in `count` blocks.
void compress_sha256_lanes(std::array<Sha256Lane, kSha256Lanes>& lanes, std::size_t count);

}  // namespace samebits
