// One tile of keys on mma.sync: scores, weights and sums. It does not matter here where the keys came from.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/attention/kernels/block.cuh"
#include "ops/attention/kernels/tile_ring.cuh"
#include "ops/attention/order.hpp"
#include "ptx/mma.cuh"

namespace samebits::attention {

// A product with these sums the weights.
template <class Half>
inline constexpr std::uint32_t kOnes = std::is_same_v<Half, Bf16> ? 0x3F803F80 : 0x3C003C00;

// A thread's share of the unnormalised softmax of its two queries. In an array of four, as mma.sync lays them
// out, element i belongs to query i / 2.
template <class Shape>
struct Sums {
  static constexpr int kPieces = Shape::kSliceColumns / 8;

  float level[2] = {kEmptyLevel, kEmptyLevel};
  float weight[4] = {};
  float value[kPieces][4] = {};

  __device__ __forceinline__ void raise_to(const float (&new_level)[2]) {
    const float factor[2] = {level_factor(level[0], new_level[0]), level_factor(level[1], new_level[1])};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weight[i] *= factor[i / 2];
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) value[piece][i] *= factor[i / 2];
    }
  }

  __device__ __forceinline__ void merge_in(const Sums& part) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float merged = fmaxf(level[which], part.level[which]);
      const float factor = level_factor(level[which], merged);
      const float part_factor = level_factor(part.level[which], merged);
      level[which] = merged;
#pragma unroll
      for (int i = 2 * which; i < 2 * which + 2; ++i) {
        weight[i] = merge(weight[i], factor, part.weight[i], part_factor);
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          value[piece][i] = merge(value[piece][i], factor, part.value[piece][i], part_factor);
        }
      }
    }
  }
};

// Whether either 16-bit value of `pair` is infinite or NaN: only a full exponent carries into the sign.
template <class Half>
__device__ __forceinline__ bool has_non_finite(std::uint32_t pair) {
  constexpr std::uint32_t kExponents = std::is_same_v<Half, Bf16> ? 0x7F807F80 : 0x7C007C00;
  constexpr std::uint32_t kCarries = 0x80008000;
  return (((pair & kExponents) + (kCarries - kExponents)) & kCarries) != 0;
}

// `keys` has a bit for each of the warp's keys that is no hole.
template <int Pieces>
__device__ __forceinline__ void hide_holes(unsigned keys, float (&scores)[Pieces][4]) {
  const unsigned own = keys >> threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < Pieces * 4; ++i) {
    if ((own >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i / 4][i % 4] = -INFINITY;
  }
}

__device__ __forceinline__ float2 larger(float2 a, float2 b) {
  return {max_or_nan(a.x, b.x), max_or_nan(a.y, b.y)};
}

// The largest of the warp's scores, for each of the thread's two queries.
template <int Pieces>
__device__ __forceinline__ float2 top_in_warp(const float (&scores)[Pieces][4]) {
  const auto of_piece = [&](const float(&s)[4]) { return larger({s[0], s[2]}, {s[1], s[3]}); };
  float2 top = of_piece(scores[0]);
#pragma unroll
  for (int piece = 1; piece < Pieces; ++piece) top = larger(top, of_piece(scores[piece]));
#pragma unroll
  for (int lanes = 1; lanes < 4; lanes *= 2)
    top = larger(top, {__shfl_xor_sync(kAllLanes, top.x, lanes), __shfl_xor_sync(kAllLanes, top.y, lanes)});
  return top;
}

// Every multiplying thread calls each public member together. seen[which] is how many of the tile's keys a
// query attends to; it may be negative, or more than a tile.
template <class Shape>
class TileMath {
 public:
  __device__ TileMath(BlockMemory<Shape>& memory, float scale, int numerics)
      : memory_(memory), to_logit_(logit_scale(scale)), numerics_(numerics) {}

  __device__ __forceinline__ void add(const TileQueue<Shape>& tiles, Stage<Shape>& stage,
                                      const int (&seen)[2], bool starts_segment, Sums<Shape>& sums) const {
    float scores[kScorePieces][4] = {};
    score(stage, scores);
    if (__any_sync(kAllLanes, min(seen[0], seen[1]) < kTileKeys)) mask(seen, scores);
    add_scored(tiles, stage, scores, starts_segment, sums);
  }

  // For queries that share a list, with `keys` as for hide_holes().
  __device__ __forceinline__ void add_listed(const TileQueue<Shape>& tiles, Stage<Shape>& stage,
                                             unsigned keys, bool starts_segment, Sums<Shape>& sums) const {
    float scores[kScorePieces][4] = {};
    score(stage, scores);
    hide_holes(keys, scores);
    add_scored(tiles, stage, scores, starts_segment, sums);
  }

  [[nodiscard]] __device__ __forceinline__ bool has_non_finite_values(const Stage<Shape>& stage) const {
    bool found = false;
#pragma unroll 2
    for (int i = coord_.thread; i < kTileKeys * Shape::kHeadChunks; i += Shape::kThreads) {
      const uint4 pairs = stage.v.chunks[i / Shape::kHeadChunks][i % Shape::kHeadChunks];
      found |= has_non_finite<Half>(pairs.x) || has_non_finite<Half>(pairs.y) ||
               has_non_finite<Half>(pairs.z) || has_non_finite<Half>(pairs.w);
    }
    return Shape::any(found);
  }

  // The slow path before add(), for a V tile with non-finite values that some queries must not see: 0 x inf
  // would be NaN. They become zero, and the sums that they should reach become NaN.
  __device__ __forceinline__ void remove_non_finite(Stage<Shape>& stage, const int (&seen)[2],
                                                    Sums<Shape>& sums) const {
    for (int column = threadIdx.x; column < Shape::kHeadSize; column += Shape::kThreads) {
      int first = kTileKeys;
#pragma unroll 1
      for (int key = kTileKeys - 1; key >= 0; --key) {
        std::uint16_t& bits = reinterpret_cast<std::uint16_t*>(stage.v.at(0, key, column / 8))[column % 8];
        if (has_non_finite<Half>(bits)) {
          bits = 0;
          first = key;
        }
      }
      memory_.first_non_finite_key[column] = static_cast<std::uint8_t>(first);
    }
    Shape::sync();
#pragma unroll
    for (int piece = 0; piece < Sums<Shape>::kPieces; ++piece) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = memory_.first_non_finite_key[coord_.column(piece) + i % 2];
        if (first < min(seen[i / 2], kTileKeys)) sums.value[piece][i] = float_from_bits(kNanF32);
      }
    }
  }

 private:
  using Half = typename Shape::Half;
  static constexpr int kScorePieces = Shape::kSliceKeys / 8;
  static constexpr int kKeySteps = kTileKeys / kStep;
  static constexpr int kSliceKeySteps = Shape::kSliceKeys / kStep;

  __device__ __forceinline__ void add_scored(const TileQueue<Shape>& tiles, Stage<Shape>& stage,
                                             const float (&scores)[kScorePieces][4], bool starts_segment,
                                             Sums<Shape>& sums) const {
    const float2 top = top_scores(scores);
    const float level[2] = {next_level(sums.level[0], top.x, to_logit_),
                            next_level(sums.level[1], top.y, to_logit_)};
    if (!starts_segment && __any_sync(kAllLanes, level[0] != sums.level[0] || level[1] != sums.level[1])) {
      sums.raise_to(level);
    }
    sums.level[0] = level[0];
    sums.level[1] = level[1];

    ptx::Matrices weights[kKeySteps];
    weigh(stage, scores, level, weights);
    tiles.await_values();
    accumulate(stage, weights, sums);
  }

  __device__ __forceinline__ void score(Stage<Shape>& stage, float (&scores)[kScorePieces][4]) const {
    const int lane = coord_.lane;
#pragma unroll
    for (int step = 0; step < Shape::kHeadSize / kStep; ++step) {
      const ptx::Matrices q =
          ptx::load_matrices(memory_.q.at_step(coord_.warp_row * kWarpQueries, lane % 16, step, lane / 16));
#pragma unroll
      for (int keys = 0; keys < kSliceKeySteps; ++keys) {
        // Both halves of the step for eight keys, then for the next eight.
        const ptx::Matrices k = ptx::load_matrices(stage.k.at_step(
            coord_.slice * Shape::kSliceKeys + keys * kStep, lane % 8 + lane / 16 * 8, step, lane / 8 % 2));
        ptx::mma_16x8x16<Half>(scores[2 * keys], q, k.pairs[0], k.pairs[1]);
        ptx::mma_16x8x16<Half>(scores[2 * keys + 1], q, k.pairs[2], k.pairs[3]);
      }
    }
  }

  __device__ __forceinline__ void mask(const int (&seen)[2], float (&scores)[kScorePieces][4]) const {
    const int first_key = coord_.slice * Shape::kSliceKeys + coord_.lane % 4 * 2;
#pragma unroll
    for (int piece = 0; piece < kScorePieces; ++piece) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (piece * 8 + i % 2 >= seen[i / 2] - first_key) scores[piece][i] = -INFINITY;
      }
    }
  }

  // Of the whole tile, for each of the two queries.
  __device__ __forceinline__ float2 top_scores(const float (&scores)[kScorePieces][4]) const {
    float2 top = top_in_warp(scores);
    if constexpr (Shape::kSlices > 1) {
      auto& tops = memory_.top_scores[coord_.warp_row];
      if (coord_.lane % 4 == 0) tops[coord_.slice][coord_.lane / 4] = top;
      Shape::sync();
#pragma unroll
      for (int slice = 0; slice < Shape::kSlices; ++slice) top = larger(top, tops[slice][coord_.lane / 4]);
    }
    return top;
  }

  // Two neighbouring pieces of scores have the layout of one left operand.
  template <class Weigh>
  __device__ __forceinline__ void weigh_by(const float (&scores)[kScorePieces][4], const float (&level)[2],
                                           ptx::Matrices (&weights)[kKeySteps]) const {
    const Weigh weighers[2] = {{level[0], to_logit_}, {level[1], to_logit_}};
#pragma unroll
    for (int keys = 0; keys < kSliceKeySteps; ++keys) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &scores[2 * keys + i / 2][i % 2 * 2];
        weights[keys].pairs[i] = narrow_pair<Half>(weighers[i % 2](pair[0]), weighers[i % 2](pair[1]));
      }
    }
  }

  __device__ __forceinline__ void weigh(Stage<Shape>& stage, const float (&scores)[kScorePieces][4],
                                        const float (&level)[2], ptx::Matrices (&weights)[kKeySteps]) const {
    if (numerics_ >= kOrderSince) {
      weigh_by<Weigher<Half>>(scores, level, weights);
    } else {
      weigh_by<CubicWeigher<Half>>(scores, level, weights);
    }
    if constexpr (Shape::kSlices > 1) {
      // The barrier of top_scores() has freed this room.
      using WarpRowWeights = uint4[kKeySteps][kWarpSize];
      static_assert(Shape::kWarpRows * sizeof(WarpRowWeights) <= sizeof(stage.room_for_weights()),
                    "the weights must fit");
      WarpRowWeights& shared = reinterpret_cast<WarpRowWeights*>(&stage.room_for_weights())[coord_.warp_row];
#pragma unroll
      for (int keys = 0; keys < kSliceKeySteps; ++keys) {
        const auto& pairs = weights[keys].pairs;
        shared[coord_.slice * kSliceKeySteps + keys][coord_.lane] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
      Shape::sync();
#pragma unroll
      for (int keys = 0; keys < kKeySteps; ++keys) {
        const uint4 pairs = shared[keys][coord_.lane];
        weights[keys] = {{pairs.x, pairs.y, pairs.z, pairs.w}};
      }
    }
  }

  __device__ __forceinline__ void accumulate(Stage<Shape>& stage, const ptx::Matrices (&weights)[kKeySteps],
                                             Sums<Shape>& sums) const {
    constexpr int kColumnSteps = Shape::kSliceColumns / kStep;
#pragma unroll
    for (int keys = 0; keys < kKeySteps; ++keys) {
      ptx::mma_16x8x16<Half>(sums.weight, weights[keys], kOnes<Half>, kOnes<Half>);
#pragma unroll
      for (int step = 0; step < kColumnSteps; ++step) {
        // Sixteen keys of eight columns, then of the next eight.
        const ptx::Matrices v = ptx::load_matrices_transposed(stage.v.at_step(
            keys * kStep, coord_.lane % 16, coord_.slice * kColumnSteps + step, coord_.lane / 16));
        ptx::mma_16x8x16<Half>(sums.value[2 * step], weights[keys], v.pairs[0], v.pairs[1]);
        ptx::mma_16x8x16<Half>(sums.value[2 * step + 1], weights[keys], v.pairs[2], v.pairs[3]);
      }
    }
  }

  BlockMemory<Shape>& memory_;
  ThreadCoord<Shape> coord_;
  float to_logit_;
  int numerics_;
};

}  // namespace samebits::attention
