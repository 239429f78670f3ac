// What a chunk's tokens give the delta rule, whatever the matrix holds: tensor-core operands in shared
// memory.
#pragma once

#include <cstdint>

#include "ops/deltanet/kernels/channels.cuh"
#include "ptx/mma.cuh"

namespace samebits::deltanet {

// The value columns that one warp takes through the tokens.
inline constexpr int kSlabColumns = 16;
inline constexpr int kSlabs = kSize / kSlabColumns;
inline constexpr int kSteps = kSize / 16;  // Of the tensor cores, over a head.

// A row for each token, of so many vectors of 16-bit values. One more spreads the rows over the banks.
template <int Vecs>
struct Tile {
  uint4 rows[kChunk][Vecs + 1];

  // Sixteen columns, as the left operand of a step, or as its right operand for eight rows and the next
  // eight.
  [[nodiscard]] __device__ __forceinline__ ptx::Matrices left(int step) const {
    return ptx::load_matrices(&rows[lane() % 16][2 * step + lane() / 16]);
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Matrices right(int step) const {
    return ptx::load_matrices(&rows[lane() % 8 + lane() / 16 * 8][2 * step + lane() / 8 % 2]);
  }
  // The same for a step over the tokens, whose results are those columns.
  [[nodiscard]] __device__ __forceinline__ ptx::Matrices right_transposed(int step) const {
    return ptx::load_matrices_transposed(&rows[lane() % 16][2 * step + lane() / 16]);
  }

  static __device__ __forceinline__ unsigned lane() { return threadIdx.x % kWarpLanes; }
};
using HeadTile = Tile<kChains>;
using SquareTile = Tile<kChunk / kVecSize>;

// A lane's part of 16 by 16 sums. Element i lies in row_of(i) and column_of(i).
struct Sums {
  static constexpr int kCount = 8;

  float halves[2][4] = {};

  static __device__ __forceinline__ int row_of(int i) {
    return static_cast<int>(threadIdx.x % kWarpLanes / 4) + i / 2 % 2 * 8;
  }
  static __device__ __forceinline__ int column_of(int i) {
    return static_cast<int>(threadIdx.x % 4 * 2) + i / 4 * 8 + i % 2;
  }
  __device__ __forceinline__ float& operator[](int i) { return halves[i / 4][i % 4]; }

  template <class Half = F16>
  __device__ __forceinline__ void add(const ptx::Matrices& left, const ptx::Matrices& right) {
    ptx::mma_16x8x16<Half>(halves[0], left, right.pairs[0], right.pairs[1]);
    ptx::mma_16x8x16<Half>(halves[1], left, right.pairs[2], right.pairs[3]);
  }
  // As a left operand.
  [[nodiscard]] __device__ __forceinline__ ptx::Matrices narrowed() const {
    const auto pair = [this](int i) {
      return narrow_pair<F16>(halves[i / 2][i % 2 * 2], halves[i / 2][i % 2 * 2 + 1]);
    };
    return {{pair(0), pair(1), pair(2), pair(3)}};
  }
};

// Of a key head.
template <bool ByChannel>
struct Keys {
  HeadTile queries;
  HeadTile keys;
};
template <>
struct Keys<true> : Keys<false> {
  HeadTile keys_at_end;
  float decays[kSize];  // Over the whole chunk.
};

// Of a value head. Row t of `solve` turns the tokens' errors into its change, and of `read` the changes into
// its result.
struct Mixers {
  SquareTile solve;
  SquareTile read;
  float since_start[kChunk];
  float until_end[kChunk];
};

struct SlabValues {
  uint4 halves[2][kChunk];
};

// The rest is only needed to make those.
struct alignas(16) Gates {
  float beta[kChunk];
  float decays[kChunk][kChunk];  // From the column's token to the row's.
  float overlaps[kChunk][kChunk];
};

// Two bf16 terms have the range that a key needs once it is divided by its decay.
struct SplitTile {
  HeadTile high;
  HeadTile low;

  __device__ __forceinline__ void put(int token, int vec, Vec8 x) {
    const RawVec8 first = narrowed(x, DType::bf16);
    high.rows[token][vec] = {first.words[0], first.words[1], first.words[2], first.words[3]};
    const Vec8 taken = widen(first, DType::bf16);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) x[i] -= taken[i];
    low.rows[token][vec] = narrow_vec<Bf16>(x);
  }
};

template <bool ByChannel>
struct ChannelScratch {};
template <>
struct ChannelScratch<true> {
  alignas(16) float decays[kChunk][kSize];  // Since the chunk's start.
  SplitTile queries;
  SplitTile keys;
  SplitTile keys_at_start;
};

// The tokens of a chunk to work on. Only those from `first` on need queries.
struct ChunkTokens {
  int start;
  int first;
  int count;
};

// For a whole warp.
template <bool ByChannel>
__device__ __forceinline__ void make_gates(const NetCall& call, const Request& request, int start, int head,
                                           Gates& gates, Mixers& mixers) {
  const auto own = static_cast<int>(threadIdx.x % kChunk);
  const RawGates raw(call, request, start + own, head);
  const float alpha = ByChannel ? 1.0F : raw.alpha(call);
  float since_start = 1;
  float since_own = 1;
  const bool stores = threadIdx.x % kWarpLanes < kChunk;
#pragma unroll
  for (int token = 0; token < kChunk; ++token) {
    const float factor = __shfl_sync(kAllLanes, alpha, token);
    (token <= own ? since_start : since_own) *= factor;
    if (stores) gates.decays[token][own] = since_own;
  }
  if (stores) {
    gates.beta[own] = raw.beta(call);
    mixers.since_start[own] = since_start;
    mixers.until_end[own] = since_own;
  }
  __syncwarp();
}

// For `threads` threads, of which this is number `thread`.
__device__ __forceinline__ void make_channel_decays(const NetCall& call, const Request& request,
                                                    const ChunkTokens& tokens, int head, int thread,
                                                    int threads, Keys<true>& keys,
                                                    ChannelScratch<true>& scratch) {
  constexpr int kAtOnce = 4;
  const DType dtype = call.a.rows.dtype;
#pragma unroll 1
  for (int own = thread; own < kSize; own += threads) {
    const int channel = head * kSize + own;
    const RawValue dt_bias(call.dt_bias.data, call.dt_bias.dtype, channel);
    const RawValue a_log(call.a_log.data, call.a_log.dtype, head);
#pragma unroll 1
    for (int first = 0; first < tokens.count; first += kChunk / 2) {
      RawValue raw[kChunk / 2];
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i)
        raw[i] = {call.a.at(request, tokens.start + first + i), dtype, channel};
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) scratch.decays[first + i][own] = raw[i].as(dtype);
    }
    const float rate = elementary::exp(a_log.as(call.a_log.dtype));
    float product = 1;
#pragma unroll 1
    for (int first = 0; first < tokens.count; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float& place = scratch.decays[first + i][own];
        place = product *= channel_decay(place, rate, dt_bias.as(call.dt_bias.dtype), call.least_log_decay);
      }
    }
    keys.decays[own] = product;
  }
}

template <bool ByChannel>
__device__ __forceinline__ void put_head(int token, int vec, Vec8 x, bool is_key, Keys<ByChannel>& keys,
                                         ChannelScratch<ByChannel>& scratch) {
  if constexpr (ByChannel) {
    const auto vec_of = [vec](const float* row) {
      return widen(load_raw<true>(row, DType::f32, vec * kVecSize, kSize), DType::f32);
    };
    const Vec8 decays = vec_of(scratch.decays[token]);
    if (is_key) {
      const Vec8 whole = vec_of(keys.decays);
      Vec8 moved;
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) moved[i] = x[i] / decays[i];
      scratch.keys_at_start.put(token, vec, moved);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) moved[i] *= whole[i];
      keys.keys_at_end.rows[token][vec] = narrow_vec<F16>(moved);
    }
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) x[i] *= decays[i];
    (is_key ? scratch.keys : scratch.queries).put(token, vec, x);
  }
  (is_key ? keys.keys : keys.queries).rows[token][vec] = narrow_vec<F16>(x);
}

// Neighbouring slabs of value heads that share their keys.
struct ValueTargets {
  int first_head;
  int heads;
  int first_slab;
  SlabValues* slabs;
  std::int64_t head_stride;
};

// For whole warps, whose threads each take eight channels of `Tokens` tokens: first keys, then queries, then
// values. Each warp calls await_decays() once.
template <int Tokens, int Slabs, bool ByChannel, class Await>
__device__ __forceinline__ void convolve_chunk(const NetCall& call, const Request& request,
                                               const ChunkTokens& tokens, const ValueTargets& values,
                                               int thread, int threads, Keys<ByChannel>& keys,
                                               ChannelScratch<ByChannel>& scratch,
                                               const Await& await_decays) {
  constexpr int kValueVecs = 2 * Slabs;
  const int runs = ceil_div(tokens.count, Tokens);
  const int end_of_keys = runs * kChains;
  const int end_of_queries = end_of_keys + (runs - tokens.first / Tokens) * kChains;
  const int items = end_of_queries + values.heads * runs * kValueVecs;
  if (thread / kWarpLanes * kWarpLanes >= items) return await_decays();
#pragma unroll 1
  for (int own = thread; own < round_up(items, kWarpLanes); own += threads) {
    // Lanes past the last item only keep their warp whole.
    const int item = min(own, items - 1);
    const bool is_key = item < end_of_keys;
    const bool is_value = item >= end_of_queries;
    const int value_run = (item - end_of_queries) / kValueVecs;
    const int head = is_value && values.heads > 1 ? value_run / runs : 0;
    const int run =
        is_value ? value_run - head * runs
                 : (is_key ? item : end_of_queries - 1 - item + tokens.first / Tokens * kChains) / kChains;
    const int vec = item % (is_value ? kValueVecs : kChains);
    const int column =
        vec * kVecSize +
        (is_value ? call.value_of(values.first_head + head) * kSize + values.first_slab * kSlabColumns
                  : (is_key ? call.key_of(values.first_head) : call.query_of(values.first_head)) * kSize);
    Vec8 x[Tokens];
    ConvWindow<Tokens>(call.qkv, call.conv_weight, request, tokens.start + run * Tokens, 1, column)
        .convolve(x);
    if (__any_sync(kAllLanes, !is_value)) {
#pragma unroll
      for (Vec8& one : x) {
        const float factor = length_factor(sum_of_squares(one), is_key ? kKeyLength : kQueryLength);
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) one[i] *= is_value ? 1.0F : factor;
      }
    }
    if (own == thread) await_decays();
#pragma unroll
    for (int i = 0; i < Tokens; ++i) {
      const int token = run * Tokens + i;
      if (!is_value) {
        put_head(token, vec, x[i], is_key, keys, scratch);
      } else if (own == item) {
        values.slabs[head * values.head_stride + vec / 2].halves[vec % 2][token] = narrow_vec<F16>(x[i]);
      }
    }
    __syncwarp();
  }
}

// Of each token's query or key, by row, with each token's key, as it has decayed by then. For a whole warp.
template <bool ByChannel>
__device__ __forceinline__ Sums overlaps_of(bool of_keys, const Keys<ByChannel>& keys,
                                            const ChannelScratch<ByChannel>& scratch, const Gates& gates) {
  Sums sums;
  if constexpr (ByChannel) {
    const SplitTile& rows = of_keys ? scratch.keys : scratch.queries;
    Sums low_high;
    Sums high_low;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const ptx::Matrices left = rows.high.left(step);
      const ptx::Matrices right = scratch.keys_at_start.high.right(step);
      sums.add<Bf16>(left, right);
      low_high.add<Bf16>(rows.low.left(step), right);
      high_low.add<Bf16>(left, scratch.keys_at_start.low.right(step));
    }
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums[i] += low_high[i] + high_low[i];
  } else {
    const HeadTile& rows = of_keys ? keys.keys : keys.queries;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) sums.add(rows.left(step), keys.keys.right(step));
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums[i] *= gates.decays[Sums::row_of(i)][Sums::column_of(i)];
  }
  return sums;
}

// Mixers::solve from the keys, or Mixers::read from the queries. For a whole warp.
template <bool ByChannel>
__device__ __forceinline__ void make_mixer(bool solves, const Keys<ByChannel>& keys,
                                           const ChannelScratch<ByChannel>& scratch, Gates& gates,
                                           Mixers& mixers) {
  Sums overlaps = overlaps_of(solves, keys, scratch, gates);
  if (!solves) {
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i)
      overlaps[i] = Sums::column_of(i) <= Sums::row_of(i) ? overlaps[i] : 0.0F;
    const ptx::Matrices narrow = overlaps.narrowed();
#pragma unroll
    for (int i = 0; i < Sums::kCount; i += 2)
      reinterpret_cast<std::uint32_t*>(mixers.read.rows[Sums::row_of(i)])[Sums::column_of(i) / 2] =
          narrow.pairs[i / 2];
    return;
  }
#pragma unroll
  for (int i = 0; i < Sums::kCount; ++i) gates.overlaps[Sums::row_of(i)][Sums::column_of(i)] = overlaps[i];
  __syncwarp();
  const auto own = static_cast<int>(threadIdx.x % kWarpLanes);
  float column[kChunk];
#pragma unroll
  for (int token = 0; token < kChunk; ++token)
    column[token] = substituted(token, own, gates.overlaps[token], gates.beta[token], column);
#pragma unroll
  for (int token = 0; token < kChunk; ++token) {
    if (own < kChunk) reinterpret_cast<F16*>(mixers.solve.rows[token])[own] = narrow<F16>(column[token]);
  }
}

}  // namespace samebits::deltanet
