// The greedy rule, and the sampler's noise and arithmetic, for twins and kernels alike. See
// docs/orders/sampling.md.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "core/portable.hpp"
#include "numerics/elementary.hpp"
#include "numerics/formats.hpp"
#include "numerics/rank.hpp"
#include "samebits/sampling.hpp"

namespace samebits {

// The largest logit of those offered, which must come in ascending order of index.
struct BestLogit {
  float value = float_from_bits(kNanF32);  // NaN until a number is offered.
  int index = 0;

  SAMEBITS_HD void offer(float logit, int at) {
    if (!is_nan(logit) && !(logit <= value)) {
      value = logit;
      index = at;
    }
  }
};

}  // namespace samebits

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
inline constexpr int kCoarseTokens = 8;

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

  [[nodiscard]] SAMEBITS_HD CoarseNoise coarse(int vec) const {
    return {philox({static_cast<std::uint32_t>(vec), position, 0, 0}, seed)};
  }

  // Gumbel noise in base 2, from 52 bits. It lies between -5.8 and 52.5.
  [[nodiscard]] SAMEBITS_HD double gumbel(int token) const {
    const std::uint64_t leading = coarse(token / kCoarseTokens).of(token % kCoarseTokens);
    const PhiloxWords fine = philox({static_cast<std::uint32_t>(token), position, 1, 0}, seed);
    const std::uint64_t bits = leading << 36 | std::uint64_t{fine[0]} << 4 | fine[1] >> 28;
    const double uniform = 1 - static_cast<double>(2 * bits + 1) * 0x1p-53;  // Exact.
    return -elementary::detail::log2(-elementary::detail::log2(uniform));
  }
};

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLowestLogit = std::numeric_limits<float>::lowest();
inline constexpr double kLog2e = 0x1.71547652b82fep0;
inline constexpr double kLn2 = 0x1.62e42fefa39efp-1;

// A token's place in its row: a better token has a larger key, and no two are equal.
using Key = std::uint64_t;
inline constexpr int kIdBits = 20;
inline constexpr int kLastId = (1 << kIdBits) - 1;
static_assert(Sample::kMaxVocabulary == kLastId + 1);

SAMEBITS_HD Key key_of(float logit, int id) {
  return Key{rank_of(logit)} << kIdBits | static_cast<Key>(kLastId - id);
}
SAMEBITS_HD float logit_of(Key key) { return value_of(static_cast<Rank>(key >> kIdBits)); }
SAMEBITS_HD int id_of(Key key) { return kLastId - static_cast<int>(key & kLastId); }

// Fixed point, so that a sum has the same bits in any order. A whole row's fits.
using Mass = std::uint64_t;
inline constexpr int kMassBits = 63 - kIdBits;
inline constexpr Mass kUnitMass = Mass{1} << kMassBits;

// Clamps to [0, 1]. A GPU does it for free.
SAMEBITS_HD float saturate(float x) {
#ifdef __CUDA_ARCH__
  return __saturatef(x);
#else
  return elementary::detail::clamp(x, 0.0F, 1.0F);
#endif
}

// To nearest even, from 0 to 2^52.
SAMEBITS_HD Mass round_to_mass(float x) {
#ifdef __CUDA_ARCH__
  return __float2ull_rn(x);
#else
  return std::bit_cast<Mass>(static_cast<double>(x) + 0x1p52) - std::bit_cast<Mass>(0x1p52);
#endif
}

// A row's distribution at one temperature. Masses are relative to the second best token, and the best counts
// as one unit too, so the others' sum keeps its digits however far the best is ahead.
class Softmax {
 public:
  // For a finite `best` and a positive temperature. On a tie, `second` equals `best`.
  SAMEBITS_HD Softmax(float best, float second, float temperature)
      : best_(best),
        second_(second > kLowestLogit ? second : kLowestLogit),
        temperature_(elementary::detail::clamp(temperature, 0x1p-64F, 0x1p64F)),
        octaves_(static_cast<float>(kLog2e) / temperature_) {}

  [[nodiscard]] SAMEBITS_HD Mass mass(float logit) const {
    constexpr float kDepth = 64;  // In octaves. Masses are 0 well before it.
    constexpr float kRounder = elementary::detail::kRounder + kMassBits;
    const float depth = saturate((second_ - logit) * (octaves_ / kDepth));
    const float rounded = std::fma(depth, -kDepth, kRounder);
    const float factor =
        elementary::detail::power_from(rounded, std::fma(depth, -kDepth, kRounder - rounded)).factor;
    // The low bits of `rounded` are the exponent.
    return round_to_mass(float_from_bits(bits_of(factor) + (bits_of(rounded) << 23)));
  }

  // The mass that top-p must keep of `total`, for p below 1. Here and below, a total includes the best token.
  [[nodiscard]] SAMEBITS_HD Mass nucleus_mass(Mass total, float p) const {
    const auto others = static_cast<double>(total - kUnitMass);
    const double spare = (1 - static_cast<double>(p)) * (kUnitMass / second_to_best() + others);
    return spare < others ? total - static_cast<Mass>(spare) : kUnitMass;
  }

  // The logarithm of the kept tokens' weight over the best one's.
  [[nodiscard]] SAMEBITS_HD double log_total(Mass total) const {
    const double others = second_to_best() * (static_cast<double>(total - kUnitMass) / kUnitMass);
    const double sum = 1 + others;
    // The quotient makes up for the rounding of the sum.
    return sum == 1 ? others : elementary::detail::log2(sum) * kLn2 * (others / (sum - 1));
  }

  [[nodiscard]] SAMEBITS_HD float logprob(float logit, Mass total) const {
    return static_cast<float>(log_weight(logit) - log_total(total));
  }

  // The kept token with the highest score is drawn.
  [[nodiscard]] SAMEBITS_HD double score(float logit, double gumbel) const {
    return std::fma(log_weight(logit), kLog2e, gumbel);
  }

  // A score that the winner misses in about one draw of 300. It decides no result.
  [[nodiscard]] SAMEBITS_HD float likely_score(Mass total) const {
    const float others = static_cast<float>(total - kUnitMass) / kUnitMass;
    const float weight = 1 + elementary::exp2((second_ - best_) * octaves_) * others;
    // A float's bits are a rough logarithm.
    return static_cast<float>(bits_of(weight) - bits_of(1.0F)) * 0x1p-23F - 3;
  }

  // False only if the token's score is below `bar`, so this decides no result. Noise is below
  // 15.48 - log2(coarse), which leaves room for rounding to whole bits.
  [[nodiscard]] SAMEBITS_HD bool may_reach(float bar, float logit, std::uint32_t coarse) const {
    constexpr float kBits = kCoarseBits;
    const float share = saturate(std::fma(logit - best_, octaves_ / kBits, (kBits + 0.25F - bar) / kBits));
    return coarse >> (bits_of(std::fma(share, kBits, elementary::detail::kRounder)) % 32) == 0;
  }

 private:
  [[nodiscard]] SAMEBITS_HD double log_weight(float logit) const {
    // Adding zero turns -0 into +0.
    return (static_cast<double>(logit) - best_ + 0.0) / temperature_;
  }
  [[nodiscard]] SAMEBITS_HD double second_to_best() const {
    constexpr double kLeastPower = -900;  // Far below f32's range, and safe to divide a mass by.
    const double power = log_weight(second_) * kLog2e;
    return elementary::detail::exp2(power > kLeastPower ? power : kLeastPower);
  }

  float best_;
  float second_;
  float temperature_;
  float octaves_;  // Of weight, for each unit of a logit.
};

// The kept tokens are those whose key is at least `least`.
struct Kept {
  Key least;
  Mass mass;
};

// The best score so far. Equal scores go to the lower id.
struct Draw {
  double score;
  int id;

  static SAMEBITS_HD Draw none() { return {-std::numeric_limits<double>::infinity(), kLastId}; }
  SAMEBITS_HD void offer(Draw other) {
    if (other.score > score || (other.score == score && other.id < id)) *this = other;
  }
};

}  // namespace samebits::sampling
