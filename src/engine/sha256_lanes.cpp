#include "engine/sha256_lanes.hpp"

#include "samebits/error.hpp"

#ifdef __x86_64__
#include <immintrin.h>

#define SAMEBITS_AVX512 __attribute__((target("avx512f")))

namespace samebits {
namespace {

// NOLINTBEGIN(portability-simd-intrinsics): it is for one instruction set.
using Words = std::uint32_t __attribute__((vector_size(64)));  // The same word of each lane.

// FIPS 180-4, 4.2.2: the first 32 bits of the fractions of the first 64 primes' cube roots.
constexpr std::array<std::uint32_t, 64> kRoundConstants = [] {
  std::array<std::uint32_t, 64> constants{};
  __uint128_t number = 1;
  for (std::uint32_t& constant : constants) {
    for (__uint128_t divisor = 0; divisor != number;) {
      ++number;
      for (divisor = 2; number % divisor != 0;) ++divisor;
    }
    __uint128_t root = 0;
    for (int bit = 35; bit >= 0; --bit) {
      if (const __uint128_t more = root | 1ULL << bit; more * more * more <= number << 96) root = more;
    }
    constant = static_cast<std::uint32_t>(root);
  }
  return constants;
}();

SAMEBITS_AVX512 inline Words rotated(Words x, int bits) { return x >> bits | x << (32 - bits); }

// Turns a block of each lane into each word of all blocks. Four perfect shuffles are a transpose.
SAMEBITS_AVX512 inline void load(const std::array<Sha256Lane, kSha256Lanes>& lanes, std::size_t offset,
                                 Words (&words)[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  __m512i rows[5][16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) rows[0][i] = _mm512_loadu_si512(lanes[i].blocks + offset);
#pragma GCC unroll 64
  for (int step = 0; step < 64; ++step) {
    const int stage = step / 16;
    const int i = step % 16;
    rows[stage + 1][i] =
        _mm512_permutex2var_epi32(rows[stage][i / 2], i % 2 == 0 ? low : high, rows[stage][i / 2 + 8]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    const auto little_endian = reinterpret_cast<Words>(rows[4][i]);
    words[i] = (rotated(little_endian, 8) & 0xFF00FF00) | (rotated(little_endian, 24) & 0x00FF00FF);
  }
}

// FIPS 180-4, 6.2.2.
SAMEBITS_AVX512 void compress(std::array<Sha256Lane, kSha256Lanes>& lanes, std::size_t count) {
  Words state[8];
  for (int i = 0; i < 8; ++i) {
    for (std::size_t lane = 0; lane < kSha256Lanes; ++lane) state[i][lane] = lanes[lane].state[i];
  }
  for (std::size_t block = 0; block < count; ++block) {
    Words w[16];
    load(lanes, block * kSha256BlockBytes, w);
    auto [a, b, c, d, e, f, g, h] = state;
#pragma GCC unroll 64
    for (int t = 0; t < 64; ++t) {
      if (t >= 16) {
        const Words old = w[(t - 15) % 16];
        const Words recent = w[(t - 2) % 16];
        w[t % 16] += (rotated(old, 7) ^ rotated(old, 18) ^ old >> 3) + w[(t - 7) % 16] +
                     (rotated(recent, 17) ^ rotated(recent, 19) ^ recent >> 10);
      }
      const Words t1 = h + (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) + (g ^ (e & (f ^ g))) +
                       kRoundConstants[t] + w[t % 16];
      const Words t2 = (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + ((a & b) | (c & (a | b)));
      h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
    }
    const Words sums[] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; ++i) state[i] += sums[i];
  }
  for (int i = 0; i < 8; ++i) {
    for (std::size_t lane = 0; lane < kSha256Lanes; ++lane) lanes[lane].state[i] = state[i][lane];
  }
}
// NOLINTEND(portability-simd-intrinsics)

}  // namespace

bool has_sha256_lanes() { return __builtin_cpu_supports("avx512f") != 0; }

void compress_sha256_lanes(std::array<Sha256Lane, kSha256Lanes>& lanes, std::size_t count) {
  if (!has_sha256_lanes()) throw Error("this CPU has no AVX-512");
  compress(lanes, count);
}

}  // namespace samebits
#else
namespace samebits {

bool has_sha256_lanes() { return false; }

void compress_sha256_lanes(std::array<Sha256Lane, kSha256Lanes>& /*lanes*/, std::size_t /*count*/) {
  throw Error("this CPU has no AVX-512");
}

}  // namespace samebits
#endif
