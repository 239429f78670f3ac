// A warp's share of the portable GEMM kernel's arithmetic: the orders of docs/orders/gemm.md.
#pragma once

#include "ops/gemm/kernels/mma_tile.cuh"
#include "ptx/mma.cuh"
#include "ptx/widen_e4m3.cuh"

namespace samebits::grouped {

template <class Tile>
class MmaSums {
 public:
  using KBlock = typename Tile::KBlock;
  using Stage = typename Tile::Stage;
  using Scales = typename Tile::Scales;

  // For a tile with this many rows.
  __device__ __forceinline__ explicit MmaSums(int rows) : has_rows_(first_row() < rows) {}

  // The whole block calls this. `left` k-blocks remain of K, counting from this stage's first.
  __device__ __forceinline__ void add_stage(Stage& stage, const Scales& scales, int left) {
    if constexpr (Tile::kSplitsStage) {
      add_blocks_of_all_warps(stage, scales, left);
    } else if (has_rows_ && (Tile::kNumKBlocks == 1 || left >= Tile::kNumKBlocks)) {
#pragma unroll
      for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block)
        add_k_block(stage.k_blocks[k_block], scales.k_blocks[k_block]);
    } else if (has_rows_) {
#pragma unroll 1
      for (int k_block = 0; k_block < left; ++k_block)
        add_k_block(stage.k_blocks[k_block], scales.k_blocks[k_block]);
    }
  }

  __device__ __forceinline__ void write(typename Tile::Results& results) const {
    if (!has_rows_) return;
    for_each_output([&](int across, int down, int i) {
      results.rows[row_of(down, i)][first_column() + across * 16 + i / 2 * 8 + lane() / 4] =
          sums_.at[across][down][i];
    });
  }

 private:
  // One instruction has 16 columns of the output by 8 rows.
  static constexpr int kAcross = Tile::kWarpColumns / 16;
  static constexpr int kDown = Tile::kWarpRows / 8;
  struct alignas(16) Outputs {
    float at[kAcross][kDown][4];
  };

  static __device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }
  static __device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / 32); }
  static __device__ __forceinline__ int first_row() { return warp() / Tile::kWarpsAcross * Tile::kWarpRows; }
  static __device__ __forceinline__ int first_column() {
    return warp() % Tile::kWarpsAcross * Tile::kWarpColumns;
  }
  static __device__ __forceinline__ int row_of(int down, int i) {
    return first_row() + down * 8 + lane() % 4 * 2 + i % 2;
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each_output(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kAcross * kDown * 4; ++i) visit(i / (kDown * 4), i / 4 % kDown, i % 4);
  }

  // 16 bits: the tensor core carries the sum through all of K. FP8: a k-block has one scale, with a chain of
  // its own.
  __device__ __forceinline__ void add_k_block(const KBlock& k_block, const float* scales) {
    if constexpr (Tile::kScaled) {
      Outputs block{};
      chain(block, k_block, first_row());
      add_block(block, scales);
    } else {
      chain(sums_, k_block, first_row());
    }
  }

  __device__ __forceinline__ void add_block(const Outputs& block, const float* scales) {
    for_each_output([&](int across, int down, int i) {
      const float scale = scales[row_of(down, i)] * scales[Scales::kOfWeights];
      sums_.at[across][down][i] = fmaf(scale, block.at[across][down][i], sums_.at[across][down][i]);
    });
  }

  // Each warp leaves its block in the k-block that only it has read, and the first adds them in order.
  __device__ __forceinline__ void add_blocks_of_all_warps(Stage& stage, const Scales& scales, int left) {
    static_assert(32 * sizeof(Outputs) <= sizeof(KBlock), "a warp's block must fit in its k-block");
    const auto block_in = [&](int k_block) {
      return reinterpret_cast<Outputs*>(&stage.k_blocks[k_block]) + lane();
    };
    if (warp() < left) {
      Outputs block{};
      chain(block, stage.k_blocks[warp()], 0);
      __syncwarp();
      *block_in(warp()) = block;
    }
    __syncthreads();
    if (warp() > 0) return;
#pragma unroll
    for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block) {
      if (k_block < left) add_block(Outputs{*block_in(k_block)}, scales.k_blocks[k_block]);
    }
  }

  // Goes on with the chains in `outputs` through one k-block. An ldmatrix reads four chunks of 8 rows of a,
  // or two chunks of 16 rows of weights.
  static __device__ __forceinline__ void chain(Outputs& outputs, const KBlock& k_block, int top) {
#pragma unroll
    for (int first = 0; first < kKBlockChunks; first += 4) {
      ptx::Matrices rows[kDown];
      const std::byte* own_row = k_block.rows + top * kKBlockBytes + swizzled(lane() % 8, first + lane() / 8);
#pragma unroll
      for (int down = 0; down < kDown; ++down)
        rows[down] = ptx::load_matrices(own_row + down * 8 * kKBlockBytes);
#pragma unroll
      for (int chunk = 0; chunk < 4; chunk += 2) {
        const std::byte* own_weights = k_block.weights + first_column() * kKBlockBytes +
                                       swizzled(lane() % 16, first + chunk + lane() / 16);
#pragma unroll
        for (int across = 0; across < kAcross; ++across)
          multiply(outputs.at[across], ptx::load_matrices(own_weights + across * 16 * kKBlockBytes), rows,
                   chunk);
      }
    }
  }

  // Two chunks are one step in 16 bits, and two in FP8. There a lane has four adjacent values of a chunk,
  // which take the same places of the step in both operands.
  static __device__ __forceinline__ void multiply(float (&sums)[kDown][4], const ptx::Matrices& weights,
                                                  const ptx::Matrices (&rows)[kDown], int chunk) {
    if constexpr (Tile::kScaled) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const ptx::F16Pairs upper = ptx::widen_e4m3(weights.pairs[2 * step]);
        const ptx::F16Pairs lower = ptx::widen_e4m3(weights.pairs[2 * step + 1]);
#pragma unroll
        for (int down = 0; down < kDown; ++down) {
          const ptx::F16Pairs row = ptx::widen_e4m3(rows[down].pairs[chunk + step]);
          ptx::mma_16x8x16<F16>(sums[down], {{upper.low, lower.low, upper.high, lower.high}}, row.low,
                                row.high);
        }
      }
    } else {
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        ptx::mma_16x8x16<typename Tile::Input>(sums[down], weights, rows[down].pairs[chunk],
                                               rows[down].pairs[chunk + 1]);
      }
    }
  }

  bool has_rows_;
  Outputs sums_{};
};

}  // namespace samebits::grouped
