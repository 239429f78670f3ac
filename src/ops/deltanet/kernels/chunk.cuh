// What a chunk's tokens give the delta rule, whatever the matrix holds: tensor-core operands in shared
// memory.
#pragma once

#include <cstdint>

#include "ops/deltanet/kernels/channels.cuh"
#include "ops/deltanet/kernels/operands.cuh"

namespace samebits::deltanet {

// The value columns that one warp takes through the tokens.
inline constexpr int kSlabColumns = 16;
inline constexpr int kSlabs = kSize / kSlabColumns;

template <Form F>
inline constexpr bool kByChannel = F == Form::by_channel;
template <Form F>
inline constexpr int kTerms = F == Form::split ? 2 : 1;

// Returns visit.operator()<the call's form>().
template <class Visit>
auto in_form(const NetCall& call, const Visit& visit) {
  if (call.form() == Form::plain) return visit.template operator()<Form::plain>();
  if (call.form() == Form::split) return visit.template operator()<Form::split>();
  return visit.template operator()<Form::by_channel>();
}

// The tiles below have a row for each token's key, and then for its query.
inline constexpr int kKeyRows = 0;
inline constexpr int kQueryRows = kChunk;

// Of a key head.
template <Form F>
struct Keys {
  Tile<2 * kChunk, kChains, kTerms<F>> heads;

  // Under which the changes enter the matrix.
  [[nodiscard]] __device__ __forceinline__ const auto& stored() const { return heads; }
};
template <>
struct Keys<Form::by_channel> {
  Tile<2 * kChunk, kChains, 1> heads;
  Tile<kChunk, kChains, 1> keys_at_end;
  float decays[kSize];  // Over the whole chunk.

  [[nodiscard]] __device__ __forceinline__ const auto& stored() const { return keys_at_end; }
};

// A token's own term outweighs the others, so split factors leave it to f32.
template <Form F>
struct Diagonals {};
template <>
struct Diagonals<Form::split> {
  float own_solve[kChunk];
  float own_read[kChunk];
};

// Of a value head. A column of the keys' rows of `factors` turns the tokens' errors into a token's change. A
// query's row turns the changes into its result.
template <Form F>
struct Mixers : Diagonals<F> {
  Tile<2 * kChunk, kChunk / kVecSize, kTerms<F>> factors;
  float since_start[kChunk];
  float until_end[kChunk];
};

// In f16, or where operands are split, as the low and the high 16 bits of f32.
template <Form F>
struct SlabValues {
  uint4 halves[kTerms<F>][2][kChunk];

  __device__ __forceinline__ void put(int token, int half, Vec8 x) {
    if constexpr (F == Form::split) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const auto pair = [&](int i) {
          return same_halves(__float_as_uint(x[i]), __float_as_uint(x[i + 1]), part);
        };
        halves[part][half][token] = {pair(0), pair(2), pair(4), pair(6)};
      }
    } else {
      halves[0][half][token] = take_term<F16>(x);
    }
  }
  // A row for each column. For a whole warp.
  [[nodiscard]] __device__ __forceinline__ Sums transposed() const {
    const unsigned lane = threadIdx.x % kWarpLanes;
    ptx::Matrices parts[kTerms<F>];
#pragma unroll
    for (int part = 0; part < kTerms<F>; ++part)
      parts[part] = ptx::load_matrices_transposed(&halves[part][lane / 8 % 2][lane % 8 + lane / 16 * 8]);
    Sums values;
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      if constexpr (F == Form::split) {
        values[i] = __uint_as_float(same_halves(parts[0].pairs[i / 2], parts[1].pairs[i / 2], i % 2));
      } else {
        values[i] = widen(F16{static_cast<std::uint16_t>(parts[0].pairs[i / 2] >> i % 2 * 16)});
      }
    }
    return values;
  }

 private:
  static __device__ __forceinline__ std::uint32_t same_halves(std::uint32_t first, std::uint32_t second,
                                                              int half) {
    return __byte_perm(first, second, half == 0 ? 0x5410 : 0x7632);
  }
};

// The rest is only needed to make those.
struct alignas(16) Gates {
  float beta[kChunk];
  float decays[kChunk][kChunk];  // From the column's token to the row's.
  float overlaps[kChunk][kChunk];
};

template <Form F>
struct ChannelScratch {};
template <>
struct ChannelScratch<Form::by_channel> {
  alignas(16) float decays[kChunk][kSize];  // Since the chunk's start.
  // Two bf16 terms have the range that a key needs once it is divided by its decay.
  Tile<2 * kChunk, kChains, 2, Bf16> heads;
  Tile<kChunk, kChains, 2, Bf16> keys_at_start;
};

// The tokens of a chunk to work on. Only those from `first` on need queries.
struct ChunkTokens {
  int start;
  int first;
  int count;

  static __device__ __forceinline__ ChunkTokens of(const Request& request, int start) {
    const int count = min(request.end() - start, kChunk);
    return {start, min(max(request.first - start, 0), count), count};
  }
};

// For a whole warp.
template <Form F>
__device__ __forceinline__ void make_gates(const NetCall& call, const Request& request, int start, int head,
                                           Gates& gates, Mixers<F>& mixers) {
  const auto own = static_cast<int>(threadIdx.x % kChunk);
  const RawGates raw(call, request, start + own, head);
  const float alpha = kByChannel<F> ? 1.0F : raw.alpha(call);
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
    const float beta = raw.beta(call);
    gates.beta[own] = beta;
    if constexpr (F == Form::split) mixers.own_solve[own] = beta;
    mixers.since_start[own] = since_start;
    mixers.until_end[own] = since_own;
  }
  __syncwarp();
}

// For `threads` threads, of which this is number `thread`.
__device__ __forceinline__ void make_channel_decays(const NetCall& call, const Request& request,
                                                    const ChunkTokens& tokens, int head, int thread,
                                                    int threads, Keys<Form::by_channel>& keys,
                                                    ChannelScratch<Form::by_channel>& scratch) {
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

template <Form F>
__device__ __forceinline__ void put_head(int token, int vec, Vec8 x, bool is_key, Keys<F>& keys,
                                         ChannelScratch<F>& scratch) {
  const int row = (is_key ? kKeyRows : kQueryRows) + token;
  if constexpr (kByChannel<F>) {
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
      keys.keys_at_end.put(token, vec, moved);
    }
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) x[i] *= decays[i];
    scratch.heads.put(row, vec, x);
  }
  keys.heads.put(row, vec, x);
}

// Neighbouring slabs of value heads that share their keys.
template <Form F>
struct ValueTargets {
  int first_head;
  int heads;
  int first_slab;
  SlabValues<F>* slabs;
  std::int64_t head_stride;
};

// For whole warps, whose threads each take eight channels of `Tokens` tokens: first keys, then queries, then
// values. Each warp calls await_decays() once.
template <int Tokens, int Slabs, Form F, class Await>
__device__ __forceinline__ void convolve_chunk(const NetCall& call, const Request& request,
                                               const ChunkTokens& tokens, const ValueTargets<F>& values,
                                               int thread, int threads, Keys<F>& keys,
                                               ChannelScratch<F>& scratch, const Await& await_decays) {
  constexpr int kValueVecs = 2 * Slabs;
  const int runs = ceil_div(tokens.count, Tokens);
  const int end_of_keys = runs * kChains;
  const int end_of_queries = end_of_keys + (runs - tokens.first / Tokens) * kChains;
  const int items = end_of_queries + values.heads * runs * kValueVecs;
  Inputs qkv = call.qkv;
  if (F == Form::plain) qkv.rows.dtype = DType::bf16;  // Which the compiler cannot know.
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
    // A remainder would be a division at run time.
    const int vec = item & ((is_value ? kValueVecs : kChains) - 1);
    const int column =
        vec * kVecSize +
        (is_value ? call.value_of(values.first_head + head) * kSize + values.first_slab * kSlabColumns
                  : (is_key ? call.key_of(values.first_head) : call.query_of(values.first_head)) * kSize);
    Vec8 x[Tokens];
    ConvWindow<Tokens>(qkv, call.conv_weight, request, tokens.start + run * Tokens, 1, column).convolve(x);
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
        values.slabs[head * values.head_stride + vec / 2].put(token, vec % 2, x[i]);
      }
    }
    __syncwarp();
  }
}

// Of each token's key or query, by row, with each token's key, as it has decayed by then. For a whole warp.
template <Form F>
__device__ __forceinline__ Sums overlaps_of(int rows, const Keys<F>& keys, const ChannelScratch<F>& scratch,
                                            const Gates& gates) {
  if constexpr (kByChannel<F>) {
    HeadSums<2, 1, Bf16> chains;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      chains.add(step, scratch.heads.left(rows, step), scratch.keys_at_start.right(0, step));
    chains.join();
    return chains.early[0];
  } else {
    HeadSums<kTerms<F>> chains;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      chains.add(step, keys.heads.left(rows, step), keys.heads.right(kKeyRows, step));
    chains.join();
    Sums& sums = chains.early[0];
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums[i] *= gates.decays[Sums::row_of(i)][Sums::column_of(i)];
    return sums;
  }
}

// The keys' or the queries' rows of Mixers::factors, for `count` tokens. For a whole warp.
template <Form F>
__device__ __forceinline__ void make_factors(int rows, int count, const Keys<F>& keys,
                                             const ChannelScratch<F>& scratch, Gates& gates,
                                             Mixers<F>& mixers) {
  Sums overlaps = overlaps_of(rows, keys, scratch, gates);
  if (rows == kQueryRows) {
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      const int earlier = Sums::row_of(i) - Sums::column_of(i);
      if constexpr (F == Form::split) {
        if (earlier == 0) mixers.own_read[Sums::row_of(i)] = overlaps[i];
      }
      if (earlier < (F == Form::split ? 1 : 0)) overlaps[i] = 0;
    }
    return mixers.factors.put(kQueryRows, overlaps);
  }
#pragma unroll
  for (int i = 0; i < Sums::kCount; ++i) gates.overlaps[Sums::row_of(i)][Sums::column_of(i)] = overlaps[i];
  __syncwarp();
  // Two lanes work out each column, and store half of it each.
  const auto own = static_cast<int>(threadIdx.x % kChunk);
  const auto half = static_cast<int>(threadIdx.x % kWarpLanes / kChunk);
  float column[kChunk] = {};
#pragma unroll
  for (int token = 0; token < kChunk; ++token) {
    if (token == kChunk / 2 && count <= token) break;
    column[token] = substituted(token, own, gates.overlaps[token], gates.beta[token], column);
  }
  Vec8 part;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    const bool is_left_out = F == Form::split && half * kVecSize + i <= own;
    part[i] = is_left_out ? 0.0F : half == 0 ? column[i] : column[kVecSize + i];
  }
  mixers.factors.put(kKeyRows + own, half, part);
}

}  // namespace samebits::deltanet
