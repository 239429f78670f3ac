// What the twins of the delta rule share.
#pragma once

#include <array>
#include <cmath>

#include "ops/deltanet/op.hpp"

namespace samebits::deltanet {

using Head = std::array<float, kSize>;

// Head number `head` of a row, or zeros if that is null.
Head head_in(const void* row, DType dtype, int head);
// A head of qkv, convolved. A query or a key has its length.
Head token_head(const NetCall& call, const Request& request, int position, int head);

struct TokenGates {
  float alpha;  // 1, where each channel has its own.
  float beta;
};
TokenGates token_gates(const NetCall& call, const Request& request, int position, int value_head);

// They fill the request's rows of call.norm.x, and update its matrices.
void recur_in_chunks(const NetCall& call, const Request& request);
void recur_in_quads(const NetCall& call, const Request& request);

// term(i) * factors[i], summed over a head, for `Width` lanes at once.
template <std::size_t Width, class Term>
std::array<float, Width> head_sum(const Term& term, const float* factors) {
  std::array<std::array<float, Width>, kChains> sums;
  for (int chain = 0; chain < kChains; ++chain) {
    const int first = chain * kChainTerms;
    for (std::size_t lane = 0; lane < Width; ++lane) {
      float sum = term(first)[lane] * factors[first];
#pragma GCC unroll 8
      for (int i = 1; i < kChainTerms; ++i) sum = std::fma(term(first + i)[lane], factors[first + i], sum);
      sums[chain][lane] = sum;
    }
  }
  for (int half = kChains / 2; half > 0; half /= 2) {
    for (int chain = 0; chain < half; ++chain) {
      for (std::size_t lane = 0; lane < Width; ++lane) sums[chain][lane] += sums[chain + half][lane];
    }
  }
  return sums[0];
}

inline float sum_of_products(const float* x, const float* y) {
  return head_sum<1>([x](int i) { return x + i; }, y)[0];
}

}  // namespace samebits::deltanet
