// The product of MXFP4 experts, on mma.sync. A block multiplies some of one expert's rows by some of its
// outputs. Each of its four warps decodes its own outputs in registers, as the left operand.
//
// Shared memory: a ring of stages, each with a k-block of the codes and of the rows, which all threads copy.
// Barriers: a __syncthreads() for each k-block. Scales may have any alignment, so they go straight to
// registers.
#pragma once

#include <cuda_bf16.h>

#include <bit>
#include <type_traits>

#include "core/launch.cuh"
#include "ops/moe/mxfp4/op.hpp"
#include "ops/moe/stacked/kernels/operands.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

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

  // Chunks past `end` become zeros. Rows past `rows` stay as they are, and their sums are dropped.
  __device__ __forceinline__ void fetch(const Matrix& source, int first_row, int rows, int first, int end) {
    const auto chunk = static_cast<int>(threadIdx.x % Chunks);
    const bool exists = first + chunk < end;
#pragma unroll
    for (int step = 0; step < Rows; step += kThreads / Chunks) {
      const int row = step + static_cast<int>(threadIdx.x / Chunks);
      if (row < rows)
        ptx::copy_16_async(at(row, chunk),
                           source.row<const uint4>(first_row + row) + (exists ? first + chunk : 0),
                           exists ? 16 : 0);
    }
  }
};

template <class Shape>
struct Stage {
  KBlock<Shape::kOutputs, kScales> codes;
  KBlock<Shape::kRows, kRowChunks> x;
};

__device__ __forceinline__ __nv_bfloat162 as_pair(std::uint32_t bits) {
  return __nv_bfloat162_raw{static_cast<std::uint16_t>(bits), static_cast<std::uint16_t>(bits >> 16)};
}

// A lane's two pairs of one step, from that step's two words of codes. bf16 holds each product exactly.
template <class Half>
__device__ __forceinline__ uint2 decode(std::uint32_t left, std::uint32_t right,
                                        const __nv_bfloat162& scale) {
  // In the lowest bits of a bf16's exponent and the highest of its fraction, a code means 2^-126 of its
  // value.
  constexpr std::uint32_t kSignsAndMagnitudes = 0x81C081C0;
  constexpr std::uint32_t kTwoTo126 = 0x7E807E80;
  const std::uint32_t bytes = __byte_perm(left, right, 0x0400 + threadIdx.x % 4 * 0x0101);
  const std::uint32_t even = (bytes & 0x000F000F) * 0x1040 & kSignsAndMagnitudes;
  const std::uint32_t odd = (bytes & 0x00F000F0) * 0x0104 & kSignsAndMagnitudes;
  const auto scaled = [scale](std::uint32_t tiny) {
    const auto pair = std::bit_cast<std::uint32_t>(
        static_cast<__nv_bfloat162_raw>(__hmul2_rn(__hmul2_rn(as_pair(tiny), as_pair(kTwoTo126)), scale)));
    if constexpr (std::is_same_v<Half, Bf16>) return pair;
    return narrow_pair<Half>(float_from_bits(pair << 16), float_from_bits(pair & 0xFFFF0000));
  };
  return {scaled(__byte_perm(even, odd, 0x5410)), scaled(__byte_perm(even, odd, 0x7632))};
}

// The scales of a k-block. The four lanes that share two outputs each hold a quarter of them.
template <int Tiles>
class Scales {
 public:
  // It only starts the loads.
  __device__ __forceinline__ void fetch(const Matrix& scales, int output, int first) {
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) {
      const int row = output + i / 4 * 16 + i % 2 * 8;
      const int column = first + static_cast<int>(threadIdx.x % 4) * 2 + i / 2 % 2;
      next_[i] =
          row < scales.rows && column < scales.columns ? scales.row<const std::uint8_t>(row)[column] : 0;
    }
  }
  __device__ __forceinline__ void advance() {
    const auto next = [this](int i) { return widen(E8m0{static_cast<std::uint8_t>(next_[i])}); };
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i) pairs_[i] = narrow_pair<Bf16>(next(2 * i), next(2 * i + 1));
  }
  // For a whole warp: that of the upper output, and that of the lower.
  [[nodiscard]] __device__ __forceinline__ __nv_bfloat162 at(int tile, int index) const {
    return as_pair(__shfl_sync(kAllLanes, pairs_[2 * tile + index % 2], index / 2, 4));
  }

 private:
  std::uint32_t next_[4 * Tiles] = {};
  std::uint32_t pairs_[2 * Tiles] = {};
};

template <class Shape>
using Sums = float[Shape::kRowTiles][Shape::kOutputTiles][4];

// `output` is the lane's first, within the block.
template <class Half, class Shape>
__device__ __forceinline__ void multiply(Stage<Shape>& stage, const Scales<Shape::kOutputTiles>& scales,
                                         int output, int rows, Sums<Shape>& sums) {
  const auto lane = static_cast<int>(threadIdx.x % kWarpLanes);
#pragma unroll
  for (int index = 0; index < kScales; ++index) {
    ptx::Matrices weights[Shape::kOutputTiles][2];
#pragma unroll
    for (int tile = 0; tile < Shape::kOutputTiles; ++tile) {
      const __nv_bfloat162 scale = scales.at(tile, index);
      const uint4 upper = *stage.codes.at(output + 16 * tile, index);
      const uint4 lower = *stage.codes.at(output + 16 * tile + 8, index);
      const auto step = [](uint2 top, uint2 bottom) {
        return ptx::Matrices{{top.x, bottom.x, top.y, bottom.y}};
      };
      weights[tile][0] = step(decode<Half>(upper.x, upper.y, __low2bfloat162(scale)),
                              decode<Half>(lower.x, lower.y, __high2bfloat162(scale)));
      weights[tile][1] = step(decode<Half>(upper.z, upper.w, __low2bfloat162(scale)),
                              decode<Half>(lower.z, lower.w, __high2bfloat162(scale)));
    }
#pragma unroll
    for (int row_tile = 0; row_tile < Shape::kRowTiles; ++row_tile) {
      // A branch for every second tile leaves two chains to overlap.
      if (row_tile > 0 && row_tile % 2 == 0 && row_tile * 8 >= rows) break;
      const ptx::Matrices x = ptx::load_matrices(stage.x.at(8 * row_tile + lane % 8, 4 * index + lane / 8));
#pragma unroll
      for (int i = 0; i < 2 * Shape::kOutputTiles; ++i) {
        const int tile = i % Shape::kOutputTiles;
        const int step = i / Shape::kOutputTiles;
        ptx::mma_16x8x16<Half>(sums[row_tile][tile], weights[tile][step], x.pairs[2 * step],
                               x.pairs[2 * step + 1]);
      }
    }
  }
}

// The grid is [blocks of rows x tiles of outputs, projections].
template <class Half, class Shape>
__global__ void __launch_bounds__(kThreads) multiply_mxfp4(const __grid_constant__ Product product) {
  extern __shared__ __align__(128) std::byte mxfp4_memory[];
  auto* stages = reinterpret_cast<Stage<Shape>*>(mxfp4_memory);
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
  const int index = product.tiles.divide(static_cast<int>(blockIdx.x));
  if (index >= *product.block_count) return;
  const Projection& projection = product.projections[blockIdx.y];
  const moe::RowBlock block = product.blocks[index];
  const Matrix codes = projection.codes[block.group];
  const Matrix scale_rows = projection.scales[block.group];
  const int first_output = product.tiles.remainder(static_cast<int>(blockIdx.x)) * Shape::kOutputs;
  const auto outputs = static_cast<int>(projection.out.columns) - first_output;
  const auto output =
      static_cast<int>(threadIdx.x / kWarpLanes * 16 * Shape::kOutputTiles + threadIdx.x % kWarpLanes / 4);
  const auto depth = static_cast<int>(scale_rows.columns);
  const int k_blocks = ceil_div(depth, kScales);

  Scales<Shape::kOutputTiles> scales;
  scales.fetch(scale_rows, first_output + output, 0);
  Sums<Shape> sums = {};
#pragma unroll 1
  for (int k = 1 - Shape::kStages; k < k_blocks; ++k) {
    if (k >= 0) {
      ptx::wait_for_copy_groups<Shape::kStages - 2>();
      __syncthreads();  // It also frees the stage of the k-block before.
    }
    if (const int ahead = k + Shape::kStages - 1; ahead < k_blocks) {
      Stage<Shape>& stage = stages[ahead % Shape::kStages];
      stage.codes.fetch(codes, first_output, outputs, ahead * kScales, depth);
      stage.x.fetch(product.x, block.first_row, block.rows, ahead * kRowChunks,
                    depth * (kRowChunks / kScales));
    }
    ptx::commit_copies();
    if (k < 0) continue;
    scales.advance();
    scales.fetch(scale_rows, first_output + output, (k + 1) * kScales);
    multiply<Half>(stages[k % Shape::kStages], scales, output, block.rows, sums);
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
  constexpr std::size_t kSharedBytes = Shape::kStages * sizeof(Stage<Shape>);
  static_assert(kSharedBytes <= kPortableSharedBytes, "every GPU must have room for the ring");
  product.tiles =
      Divisor::of(ceil_div(static_cast<int>(product.projections[0].out.columns), Shape::kOutputs));
  const Grid grid{dim3(max_blocks * product.tiles.value, projections), dim3(kThreads), kSharedBytes};
  if (product.x.dtype == DType::bf16)
    return launch_kernel<multiply_mxfp4<Bf16, Shape>>(grid, stream, product);
  launch_kernel<multiply_mxfp4<F16, Shape>>(grid, stream, product);
}

}  // namespace samebits::mxfp4
