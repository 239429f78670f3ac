// The product of MXFP4 experts, on mma.sync. A block multiplies some of one expert's rows by some of its
// outputs. Each of its four warps decodes its own outputs in registers, as the left operand.
//
// Shared memory: a ring of stages, each with a k-block of the codes, their scales and the rows, which all
// threads copy. Weights set out while the kernel before still makes the rows.
// Barriers: a __syncthreads() for each k-block.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/launch.cuh"
#include "ops/moe/mxfp4/op.hpp"
#include "ops/moe/stacked/kernels/operands.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"
#include "ptx/registers.cuh"

namespace samebits::mxfp4 {

inline constexpr int kThreads = 128;
inline constexpr int kScales = 8;  // Of an output, in a k-block. The codes of one are a chunk of 16 bytes.
inline constexpr int kRowChunks = kScales * kMxfp4Block / kVecSize;

// A tile is 8 rows, or 16 outputs of a warp.
template <int RowTiles, int OutputTiles, int Stages>
struct Shape {
  static constexpr int kRowTiles = RowTiles;
  static constexpr int kOutputTiles = OutputTiles;
  static constexpr int kStages = Stages;
  static constexpr int kRows = 8 * RowTiles;
  static constexpr int kOutputs = kThreads / kWarpLanes * 16 * OutputTiles;
};

struct Projection {
  Projection(const Mxfp4Weights& weights, const Matrix& sums)
      : codes(gemm::as_stack(weights.codes)), scales(gemm::as_stack(weights.scales)), out(sums) {}

  gemm::Stack codes;
  gemm::Stack scales;
  Matrix out;
};

struct Product {
  Matrix x;
  Projection projections[2];
  const moe::RowBlock* blocks;
  const int* block_count;
  Divisor tiles;  // Of outputs.
};

// Chunks are permuted within each 128 bytes, so that eight rows lie in different banks.
template <int Rows, int Chunks>
struct KBlock {
  uint4 chunks[Rows][Chunks];

  [[nodiscard]] __device__ uint4* at(int row, int chunk) { return &chunks[row][chunk ^ (row & 7)]; }
};

// A thread's part in copying a matrix, k-block by k-block. Chunks past its end become zeros. Rows past `rows`
// stay as they are, and their sums are dropped.
template <int Rows, int Chunks>
class Copier {
 public:
  __device__ Copier(const Matrix& source, int first_row, int rows, int chunks)
      : rows_(rows - row()), left_(chunks - chunk()) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      next_[i] =
          ptx::computed_once_global(source.row<const uint4>(first_row + row() + i * kRowsAtOnce) + chunk());
  }

  __device__ __forceinline__ void copy(KBlock<Rows, Chunks>& target) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int step = i * kRowsAtOnce;
      if (step < rows_)
        ptx::copy_16_async(target.chunks[step / 8 * 8] + places_[step % 8 / 4], next_[i], left_ > 0 ? 16 : 0);
      next_[i] += Chunks;
    }
    left_ -= Chunks;
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / Chunks;
  static constexpr int kCopies = Rows / kRowsAtOnce;
  static __device__ int row() { return static_cast<int>(threadIdx.x / Chunks); }
  static __device__ int chunk() { return static_cast<int>(threadIdx.x % Chunks); }
  static __device__ unsigned place(int step) {
    return ptx::computed_once((step + row()) * Chunks + (chunk() ^ (step + row()) % 8));
  }

  const uint4* next_[kCopies];
  unsigned places_[2] = {place(0), place(4)};
  int rows_;
  int left_;
};

// The same for scales, which may have any alignment.
template <int Outputs>
class ScaleCopier {
 public:
  __device__ ScaleCopier(const Matrix& scales, int first_output)
      : next_(scales.row<const std::uint8_t>(first_output + threadIdx.x / 2) + threadIdx.x % 2 * 4),
        stride_(scales.row_bytes * (kThreads / 2)),
        outputs_(static_cast<int>(scales.rows - first_output - threadIdx.x / 2)),
        left_(static_cast<int>(scales.columns - threadIdx.x % 2 * 4)) {}

  __device__ __forceinline__ void copy(std::uint8_t (&target)[Outputs][kScales]) {
#pragma unroll
    for (int step = 0; step < Outputs / (kThreads / 2) && step * (kThreads / 2) < outputs_; ++step) {
      const std::uint8_t* source = next_ + step * stride_;
      std::uint8_t* own = target[step * (kThreads / 2)] + threadIdx.x * 4;
      if (left_ >= 4 && reinterpret_cast<std::uintptr_t>(source) % 4 == 0) {
        ptx::copy_word_async(own, source);
      } else {
#pragma unroll 1
        for (int i = 0; i < 4; ++i) own[i] = i < left_ ? source[i] : 0;
      }
    }
    next_ += kScales;
    left_ -= kScales;
  }

 private:
  const std::uint8_t* next_;
  std::int64_t stride_;
  int outputs_;
  int left_;
};

template <class Shape>
struct alignas(128) Stage {
  KBlock<Shape::kOutputs, kScales> codes;
  KBlock<Shape::kRows, kRowChunks> x;
  std::uint8_t scales[Shape::kOutputs][kScales];
};

// Of bf16 pairs. Adding -0 changes no product.
__device__ __forceinline__ std::uint32_t times(std::uint32_t a, std::uint32_t b,
                                               std::uint32_t addend = 0x80008000) {
  std::uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
  return result;
}

// One half of a pair, twice. A multiplication takes that as an operand at no cost.
template <int Which>
__device__ __forceinline__ std::uint32_t in_both(std::uint32_t pair) {
  std::uint32_t both;
  asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"(static_cast<std::uint16_t>(pair >> 16 * Which)));
  return both;
}

// From an e8m0 code in each half to a bf16 pair. The least is subnormal, and the largest NaN.
__device__ __forceinline__ std::uint32_t widen_scales(std::uint32_t codes) {
  std::uint32_t pair;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(codes << 7), "r"(0x00400040));
  return times(pair, 0, pair);
}

inline constexpr std::uint32_t kTwoTo126 = 0x7E807E80;

__device__ __forceinline__ uint2 cross(std::uint32_t left, std::uint32_t right) {
  return {__byte_perm(left, right, 0x5410), __byte_perm(left, right, 0x7632)};
}

// A lane's two pairs of one step, from that step's two words of codes. bf16 holds each product exactly.
// Unless it `Raises` the codes by 2^126, the scale has been. `Crossed` pairs are the even values and the odd
// ones, which saves two permutes.
template <class Half, bool Raises, bool Crossed>
__device__ __forceinline__ uint2 decode(std::uint32_t left, std::uint32_t right, std::uint32_t scale) {
  // In the lowest bits of a bf16's exponent and the highest of its fraction, a code means 2^-126 of its
  // value.
  constexpr std::uint32_t kSignsAndMagnitudes = 0x81C081C0;
  const std::uint32_t bytes = __byte_perm(left, right, 0x0400 + threadIdx.x % 4 * 0x0101);
  const std::uint32_t even = (bytes & 0x000F000F) * 0x1040 & kSignsAndMagnitudes;
  const std::uint32_t odd = (bytes & 0x00F000F0) * 0x0104 & kSignsAndMagnitudes;
  const auto scaled = [scale](std::uint32_t tiny) {
    const std::uint32_t pair = times(Raises ? times(tiny, kTwoTo126) : tiny, scale);
    if constexpr (std::is_same_v<Half, Bf16>) return pair;
    return narrow_pair<Half>(float_from_bits(pair << 16), float_from_bits(pair & 0xFFFF0000));
  };
  const uint2 pairs = Crossed ? uint2{even, odd} : cross(even, odd);
  return {scaled(pairs.x), scaled(pairs.y)};
}

template <class Shape>
using Sums = float[Shape::kRowTiles][Shape::kOutputTiles][4];

// The four lanes that share two outputs each hold a quarter of their scales.
template <class Shape>
using Scales = std::uint32_t[Shape::kOutputTiles][2];

// For a whole warp. Returns whether all could be raised by 2^126, as those of a trained model can.
template <class Shape>
__device__ __forceinline__ bool load_scales(const Stage<Shape>& stage, int output, int outputs,
                                            Scales<Shape>& scales) {
  bool overflows = false;
#pragma unroll
  for (int tile = 0; tile < Shape::kOutputTiles; ++tile) {
    const auto two = [&](int row) -> std::uint32_t {
      return row < outputs ? reinterpret_cast<const std::uint16_t*>(stage.scales[row])[threadIdx.x % 4] : 0;
    };
    const std::uint32_t four = __byte_perm(two(output + 16 * tile), two(output + 16 * tile + 8), 0x5410);
    overflows |= (four & ((four & 0x7F7F7F7F) + 0x7F7F7F7F) & 0x80808080) != 0;  // A code above 128.
    scales[tile][0] = widen_scales(four & 0x00FF00FF);
    scales[tile][1] = widen_scales(four >> 8 & 0x00FF00FF);
  }
  if (__any_sync(kAllLanes, overflows)) return false;
#pragma unroll
  for (int i = 0; i < 2 * Shape::kOutputTiles; ++i)
    scales[i / 2][i % 2] = times(scales[i / 2][i % 2], kTwoTo126);
  return true;
}

// `output` is the lane's first, within the block.
template <class Half, class Shape, int RowTiles, bool Raises>
__device__ __forceinline__ void multiply(Stage<Shape>& stage, const Scales<Shape>& scales, int output,
                                         Sums<Shape>& sums) {
  // Within a step, the order of the products is free. So the rows may be permuted in place of the weights.
  constexpr bool kCrossed = RowTiles < 2 * Shape::kOutputTiles;
  const auto lane = static_cast<int>(threadIdx.x % kWarpLanes);
#pragma unroll
  for (int index = 0; index < kScales; ++index) {
    ptx::Matrices weights[Shape::kOutputTiles][2];
#pragma unroll
    for (int tile = 0; tile < Shape::kOutputTiles; ++tile) {
      const std::uint32_t scale = __shfl_sync(kAllLanes, scales[tile][index % 2], index / 2, 4);
      const uint4* codes = stage.codes.at(output, index) + 16 * tile * kScales;
      const uint4 upper = codes[0];
      const uint4 lower = codes[8 * kScales];
      const auto step = [](uint2 first, uint2 second) {
        return ptx::Matrices{{first.x, second.x, first.y, second.y}};
      };
      const auto top = [&](std::uint32_t left, std::uint32_t right) {
        return decode<Half, Raises, kCrossed>(left, right, in_both<0>(scale));
      };
      const auto bottom = [&](std::uint32_t left, std::uint32_t right) {
        return decode<Half, Raises, kCrossed>(left, right, in_both<1>(scale));
      };
      weights[tile][0] = step(top(upper.x, upper.y), bottom(lower.x, lower.y));
      weights[tile][1] = step(top(upper.z, upper.w), bottom(lower.z, lower.w));
    }
#pragma unroll
    for (int row_tile = 0; row_tile < RowTiles; ++row_tile) {
      const ptx::Matrices x = ptx::load_matrices(stage.x.at(lane % 8, index % 2 * 4 + lane / 8) +
                                                 (8 * row_tile * kRowChunks + index / 2 * 8));
#pragma unroll
      for (int i = 0; i < 2 * Shape::kOutputTiles; ++i) {
        const int tile = i % Shape::kOutputTiles;
        const int step = i / Shape::kOutputTiles;
        const uint2 own{x.pairs[2 * step], x.pairs[2 * step + 1]};
        const uint2 pairs = kCrossed ? cross(own.x, own.y) : own;
        ptx::mma_16x8x16<Half>(sums[row_tile][tile], weights[tile][step], pairs.x, pairs.y);
      }
    }
  }
}

// The grid is [blocks of rows x tiles of outputs, projections].
template <class Half, class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kRowTiles > 2 ? 2 : 4)
    multiply_mxfp4(const __grid_constant__ Product product) {
  extern __shared__ __align__(128) std::byte mxfp4_memory[];
  auto* stages = reinterpret_cast<Stage<Shape>*>(ptx::computed_once(mxfp4_memory));
  // The packing ended before this kernel started, but L1 may be older.
  const int index = product.tiles.divide(static_cast<int>(blockIdx.x));
  const int4 words = __ldcg(reinterpret_cast<const int4*>(product.blocks + index));
  if (index >= __ldcg(product.block_count)) return ptx::wait_for_prior_kernels();
  const Projection& projection = product.projections[blockIdx.y];
  const moe::RowBlock block{words.x, words.y, words.z};
  const Matrix codes = projection.codes[block.group];
  const Matrix scale_rows = projection.scales[block.group];
  const int first_output = product.tiles.remainder(static_cast<int>(blockIdx.x)) * Shape::kOutputs;
  const auto outputs = static_cast<int>(projection.out.columns) - first_output;
  const auto output =
      static_cast<int>(threadIdx.x / kWarpLanes * 16 * Shape::kOutputTiles + threadIdx.x % kWarpLanes / 4);
  const auto depth = static_cast<int>(scale_rows.columns);
  const int k_blocks = ceil_div(depth, kScales);

  Copier<Shape::kOutputs, kScales> weights(codes, first_output, outputs, depth);
  ScaleCopier<Shape::kOutputs> scales(scale_rows, first_output);
  Copier<Shape::kRows, kRowChunks> rows(product.x, block.first_row, block.rows,
                                        depth * (kRowChunks / kScales));
  const auto copy_weights = [&](Stage<Shape>& stage) {
    weights.copy(stage.codes);
    scales.copy(stage.scales);
  };
#pragma unroll 1
  for (int k = 0; k < min(k_blocks, Shape::kStages - 1); ++k) copy_weights(stages[k]);
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int k = 0; k < Shape::kStages - 1; ++k) {
    if (k < k_blocks) rows.copy(stages[k].x);
    ptx::commit_copies();
  }

  Sums<Shape> sums = {};
  int free = Shape::kStages - 1;
#pragma unroll 1
  for (int k = 0; k < k_blocks; ++k) {
    ptx::wait_for_copy_groups<Shape::kStages - 2>();
    __syncthreads();  // It also frees the stage of the k-block before.
    if (k + Shape::kStages - 1 < k_blocks) {
      copy_weights(stages[free]);
      rows.copy(stages[free].x);
    }
    ptx::commit_copies();
    free = free + 1 == Shape::kStages ? 0 : free + 1;
    Scales<Shape> own;
    if (!load_scales(stages[free], output, outputs, own)) {
      multiply<Half, Shape, Shape::kRowTiles, true>(stages[free], own, output, sums);
    } else if (Shape::kRowTiles > 1 && 2 * block.rows <= Shape::kRows) {
      multiply<Half, Shape, Shape::kRowTiles / 2, false>(stages[free], own, output, sums);
    } else {
      multiply<Half, Shape, Shape::kRowTiles, false>(stages[free], own, output, sums);
    }
  }

#pragma unroll
  for (int i = 0; i < Shape::kRowTiles * Shape::kOutputTiles * 4; ++i) {
    const int row_tile = i / 4 / Shape::kOutputTiles;
    const int tile = i / 4 % Shape::kOutputTiles;
    const int row = row_tile * 8 + static_cast<int>(threadIdx.x % 4) * 2 + i % 2;
    const int column = output + 16 * tile + i / 2 % 2 * 8;
    if (row < block.rows && column < outputs)
      projection.out.row<float>(block.first_row + row)[first_output + column] =
          narrow<float>(sums[row_tile][tile][i % 4]);
  }
}

template <class Shape>
void launch_product(Product product, int max_blocks, int projections, Stream stream) {
  const std::int64_t k_blocks = ceil_div(product.x.columns, kScales * kMxfp4Block);
  static_assert(Shape::kStages * sizeof(Stage<Shape>) <= kPortableSharedBytes,
                "every GPU must have room for the ring");
  product.tiles =
      Divisor::of(ceil_div(static_cast<int>(product.projections[0].out.columns), Shape::kOutputs));
  const Grid grid{dim3(max_blocks * product.tiles.value, projections), dim3(kThreads),
                  std::min<std::size_t>(Shape::kStages, k_blocks) * sizeof(Stage<Shape>)};
  if (product.x.dtype == DType::bf16)
    return launch_kernel<multiply_mxfp4<Bf16, Shape>>(grid, stream, product);
  launch_kernel<multiply_mxfp4<F16, Shape>>(grid, stream, product);
}

}  // namespace samebits::mxfp4
