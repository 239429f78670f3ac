// The greedy choice and the sampler in float64.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

namespace samebits::reference {

inline std::int32_t greedy_choice(const std::vector<double>& logits) {
  const auto below = [](double left, double right) {
    return std::isnan(left) ? !std::isnan(right) : left < right;
  };
  return static_cast<std::int32_t>(std::max_element(logits.begin(), logits.end(), below) - logits.begin());
}

// Philox4x32-10.
inline std::array<std::uint32_t, 4> philox(std::array<std::uint32_t, 4> x, std::uint64_t seed) {
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t a = x[0] * 0xD2511F53ULL;
    const std::uint64_t b = x[2] * 0xCD9E8D57ULL;
    x[0] = (b >> 32) ^ x[1] ^ (seed + round * 0x9E3779B9ULL);
    x[2] = (a >> 32) ^ x[3] ^ ((seed >> 32) + round * 0xBB67AE85ULL);
    x[1] = b;
    x[3] = a;
  }
  return x;
}

inline double gumbel(std::uint64_t seed, std::uint32_t position, std::uint32_t id) {
  const std::uint32_t coarse =
      philox({id / 8, position, 0, 0}, seed).at(id % 8 / 2) >> (id % 2 * 16) & 0xFFFF;
  const auto fine = philox({id, position, 1, 0}, seed);
  const double u = coarse * 0x1p-16 + fine[0] * 0x1p-48 + ((fine[1] >> 28) + 0.5) * 0x1p-52;
  return -std::log(-std::log1p(-u));
}

// Each token's log-probability, for a row with a finite maximum, no NaN and a positive temperature.
inline std::vector<double> logprobs(const std::vector<double>& logits, double temperature = 1, int top_k = 0,
                                    double top_p = 1) {
  std::vector<int> kept(logits.size());
  std::iota(kept.begin(), kept.end(), 0);
  if (top_k > 0 || top_p < 1) {
    std::ranges::stable_sort(kept, [&](int left, int right) { return logits[left] > logits[right]; });
  }
  if (top_k > 0 && top_k < std::ssize(kept)) kept.resize(top_k);
  const int best = greedy_choice(logits);
  const auto log_weight = [&](int id) {
    return (logits[id] - logits[best]) / std::clamp(temperature, 0x1p-64, 0x1p64);
  };
  const auto weight_of_others = [&] {
    double sum = 0;
    for (const int id : kept) sum += id == best ? 0 : std::exp(log_weight(id));
    return sum;
  };
  if (top_p < 1) {
    const double goal = top_p * (1 + weight_of_others());
    std::size_t count = 1;
    for (double sum = 1; sum < goal && count < kept.size(); ++count) sum += std::exp(log_weight(kept[count]));
    kept.resize(count);
  }
  const double log_total = std::log1p(weight_of_others());
  std::vector<double> result(logits.size(), -std::numeric_limits<double>::infinity());
  for (const int id : kept) result[id] = log_weight(id) - log_total;
  return result;
}

inline std::int32_t gumbel_max(std::vector<double> logprobs, std::uint64_t seed, std::uint32_t position) {
  for (std::uint32_t id = 0; id < logprobs.size(); ++id) {
    if (std::isfinite(logprobs[id])) logprobs[id] += gumbel(seed, position, id);
  }
  return greedy_choice(logprobs);
}

}  // namespace samebits::reference
