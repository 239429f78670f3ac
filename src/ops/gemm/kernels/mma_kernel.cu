// The GEMM of GPUs other than Hopper, for dense and grouped calls. A block takes a tile through all of K.
//
//   all threads: cp.async --> 3 or 6 stages --> each warp: ldmatrix and mma.sync on its part of the tile
//
// Shared memory: [stages, whose k-blocks are weights and then rows] [each stage's FP8 scales].
// At the end of a tile, the results take the stages' place.
// Barriers: a __syncthreads() for each stage, after the wait for its copies, and a second with kSplitsStage.
// Three more come before, between and after the writing and the storing of the results.
#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "core/divisor.hpp"
#include "core/kernel_set.hpp"
#include "core/launch.cuh"
#include "numerics/formats.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"
#include "ptx/registers.cuh"
#include "ptx/widen_e4m3.cuh"

namespace samebits::grouped {

using gemm::kKBlockBytes;

inline constexpr int kMmaStages = 3;
inline constexpr int kDeepMmaStages = 6;

// A k-block's rows are cut into chunks of 16 bytes, which each row permutes so that ldmatrix reads eight rows
// from different banks.
inline constexpr int kChunkBytes = 16;
inline constexpr int kKBlockChunks = kKBlockBytes / kChunkBytes;

__device__ __forceinline__ int swizzled(int row, int chunk) {
  return row * kKBlockBytes + (chunk ^ row % kKBlockChunks) * kChunkBytes;
}

// Weights are the 16-row operand of mma.sync, so that a few rows of `a` waste little of it.
template <class InputType, int Rows, int Columns, int KBlocks>
struct MmaTile {
  using Input = InputType;
  static constexpr bool kScaled = std::is_same_v<Input, E4m3>;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kNumKBlocks = KBlocks;
  static_assert(kFp8Block % kColumns == 0, "a tile must lie within one row of weight scales");

  // The narrowest tile has too few outputs for four warps. In FP8 each warp then multiplies one k-block of a
  // stage. A 16-bit chain cannot be cut, so two warps only load.
  static constexpr bool kSplitsStage = kScaled && kRows == 16;
  static constexpr int kWarpRows = kSplitsStage ? kRows : std::min(kRows / 2, 32);
  static constexpr int kWarpColumns = kColumns == 128 ? 64 : 16;
  static constexpr int kWarpsAcross = kColumns / kWarpColumns;
  static constexpr int kWarps = std::max(4, kRows / kWarpRows * kWarpsAcross);
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = kColumns == 128 ? 1 : 2;  // As shared memory allows.
  static_assert(!kSplitsStage || (kWarps == kNumKBlocks && kWarpsAcross == 1), "a warp for each k-block");

  struct KBlock {
    std::byte weights[kColumns * kKBlockBytes];
    std::byte rows[kRows * kKBlockBytes];
  };
  struct Stage {
    KBlock k_blocks[kNumKBlocks];
  };
  // Those of all stages follow the last stage.
  struct Scales {
    static constexpr int kOfWeights = kRows;  // After one for each row.
    alignas(8) float k_blocks[kNumKBlocks][kRows + 2];
  };
  // Takes the ring's place at the end of a tile. The padding spreads a warp's writes over all banks.
  struct Results {
    alignas(16) float rows[kRows][kColumns + 4];
  };

  static constexpr std::size_t shared_bytes(int stages) {
    return stages * (sizeof(Stage) + (kScaled ? sizeof(Scales) : 0));
  }
  static_assert(sizeof(Results) <= kMmaStages * sizeof(Stage), "the results must fit in the ring");
};

// The outputs that one block of threads works on.
struct MmaPlace {
  RowBlock block;
  int column;
  int columns;  // Those that exist.
};

// One thread's share of the copies. Rows that do not exist are not copied. They multiply whatever is in
// shared memory, and are never stored.
template <class Tile>
class MmaLoader {
 public:
  __device__ __forceinline__ MmaLoader(const Matrix& a, const Matrix& a_scale, const Projection& projection,
                                       const MmaPlace& place)
      : depth_bytes_(static_cast<int>(a.columns * sizeof(typename Tile::Input))),
        weights_(own_rows(projection.weight[place.block.group], place.column, place.columns)),
        rows_(own_rows(a, place.block.first_row, place.block.rows)) {
    if constexpr (Tile::kScaled) {
      static_assert((Tile::kRows + 1) * Tile::kNumKBlocks <= Tile::kThreads,
                    "a thread for each scale of a stage");
      if (scale_line() < place.block.rows) {
        scales_ = a_scale.row<const float>(place.block.first_row + scale_line());
      } else if (scale_line() == Tile::Scales::kOfWeights) {
        scales_ = projection.scale[place.block.group].row<const float>(place.column / kFp8Block);
      }
    }
  }

  // Past the end of K, values are zero and scales are left as they were.
  __device__ __forceinline__ void load(int first_k_block, typename Tile::Stage& stage,
                                       typename Tile::Scales& scales) const {
    const int start = first_k_block * kKBlockBytes;
    if (start + Tile::kNumKBlocks * kKBlockBytes <= depth_bytes_) {
      // A constant size and constant distances take far fewer instructions.
      const OwnRows weights = weights_.after(start + chunk() * kChunkBytes);
      const OwnRows rows = rows_.after(start + chunk() * kChunkBytes);
#pragma unroll
      for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block) {
        copy<Tile::kColumns>(stage.k_blocks[k_block].weights, weights.after(k_block * kKBlockBytes),
                             kChunkBytes);
        copy<Tile::kRows>(stage.k_blocks[k_block].rows, rows.after(k_block * kKBlockBytes), kChunkBytes);
      }
    } else {
#pragma unroll 1
      for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block) {
        const int own = start + k_block * kKBlockBytes + chunk() * kChunkBytes;
        const int bytes = min(max(depth_bytes_ - own, 0), kChunkBytes);
        const int offset = bytes > 0 ? own : 0;
        copy<Tile::kColumns>(stage.k_blocks[k_block].weights, weights_.after(offset), bytes);
        copy<Tile::kRows>(stage.k_blocks[k_block].rows, rows_.after(offset), bytes);
      }
    }
    if constexpr (Tile::kScaled) {
      const int k_block = static_cast<int>(threadIdx.x % Tile::kNumKBlocks);
      if (scales_ != nullptr && (first_k_block + k_block) * kKBlockBytes < depth_bytes_)
        ptx::copy_word_async(&scales.k_blocks[k_block][scale_line()], scales_ + first_k_block + k_block);
    }
  }

 private:
  // The rows that the block's threads copy at once.
  static constexpr int kPassRows = Tile::kThreads / kKBlockChunks;

  struct OwnRows {
    const std::byte* first;
    std::int64_t row_bytes;
    int count;  // From the first to the end of the tile.

    [[nodiscard]] __device__ __forceinline__ OwnRows after(int bytes) const {
      return {first + bytes, row_bytes, count};
    }
  };

  static __device__ __forceinline__ int row() { return static_cast<int>(threadIdx.x / kKBlockChunks); }
  static __device__ __forceinline__ int chunk() { return static_cast<int>(threadIdx.x % kKBlockChunks); }
  static __device__ __forceinline__ int scale_line() {
    return static_cast<int>(threadIdx.x / Tile::kNumKBlocks);
  }

  static __device__ __forceinline__ OwnRows own_rows(const Matrix& matrix, int first, int count) {
    return {ptx::computed_once_global(matrix.row(first + row())), matrix.row_bytes, count - row()};
  }

  template <int Rows>
  static __device__ __forceinline__ void copy(std::byte* k_block, const OwnRows& source, int bytes) {
    static_assert(Rows % kPassRows == 0 && kPassRows % kKBlockChunks == 0,
                  "whole passes, all swizzled alike");
    std::byte* target = k_block + swizzled(row(), chunk());
#pragma unroll
    for (int below = 0; below < Rows; below += kPassRows) {
      if (below < source.count)
        ptx::copy_16_async(target + below * kKBlockBytes, source.first + below * source.row_bytes, bytes);
    }
  }

  int depth_bytes_;
  OwnRows weights_;
  OwnRows rows_;
  const float* scales_ = nullptr;
};

// A warp's share of the arithmetic: the orders of docs/orders/gemm.md.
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

namespace {

struct MmaParams {
  Matrix a;
  Matrix a_scale;
  Projection projections[kMaxProjections];
  BlockList list;
  // Blocks of rows that take a tile of weights side by side, so that they find it in L2. The grid has the
  // tiles of a band along x, and bands along y.
  Divisor band;
  int projection_tiles;  // Across one projection.
  int k_blocks;
  int stages;
  bool aligned_out;
};

template <class Tile>
__device__ __forceinline__ void multiply_tile(const MmaParams& p, const MmaLoader<Tile>& loader,
                                              MmaSums<Tile>& sums, std::byte* shared) {
  auto* stages = reinterpret_cast<typename Tile::Stage*>(shared);
  auto* scales = reinterpret_cast<typename Tile::Scales*>(stages + p.stages);
  const auto fetch = [&](int first_k_block, int stage) {
    if (first_k_block < p.k_blocks) loader.load(first_k_block, stages[stage], scales[stage]);
    ptx::commit_copies();
  };
  int spare = 0;
#pragma unroll 1
  for (; spare < p.stages - 1; ++spare) fetch(spare * Tile::kNumKBlocks, spare);
#pragma unroll 1
  for (int k_block = 0; k_block < p.k_blocks; k_block += Tile::kNumKBlocks) {
    if (p.stages == kMmaStages) {
      ptx::wait_for_copy_groups<kMmaStages - 2>();
    } else {
      ptx::wait_for_copy_groups<kDeepMmaStages - 2>();
    }
    __syncthreads();  // The next stage has landed, and no warp still reads the spare one.
    fetch(k_block + (p.stages - 1) * Tile::kNumKBlocks, spare);
    spare = spare + 1 == p.stages ? 0 : spare + 1;
    sums.add_stage(stages[spare], scales[spare], p.k_blocks - k_block);
  }
}

// A thread keeps to eight columns.
template <class Tile>
__device__ __forceinline__ void store_tile(const typename Tile::Results& results,
                                           const Projection& projection, const MmaPlace& place,
                                           bool aligned) {
  constexpr int kVecsAcross = Tile::kColumns / kVecSize;
  const int own = static_cast<int>(threadIdx.x % kVecsAcross) * kVecSize;
  const int column = place.column + own;
  const int width = place.column + place.columns;
  const Matrix& out = projection.out;
  const bool biased = projection.bias.first.data != nullptr;
  const Matrix biases = projection.bias[place.block.group];
  const Vec8 bias =
      widen(load_raw<false>(biases.data, biases.dtype, column, biased ? width : 0), biases.dtype);
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x / kVecsAcross); row < place.block.rows;
       row += Tile::kThreads / kVecsAcross) {
    Vec8 values = widen(load_raw<true>(results.rows[row], DType::f32, own, Tile::kColumns), DType::f32);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] = biased ? values[i] + bias[i] : values[i];
    if (projection.adds) {
      const Vec8 earlier =
          widen(load_raw<false>(out.row(place.block.first_row + row), DType::f32, column, width), DType::f32);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) values[i] += earlier[i];
    }
    if (aligned && column + kVecSize <= width) {
      store_vec<true>(out.row(place.block.first_row + row), out.dtype, column, width, values);
    } else {
      store_vec<false>(out.row(place.block.first_row + row), out.dtype, column, width, values);
    }
  }
}

// With no list, the blocks cover all rows and have the first group.
template <class Tile>
__device__ __forceinline__ RowBlock block_at(const MmaParams& p, int index) {
  if (p.list.blocks != nullptr) return p.list.blocks[index];
  return {0, index * Tile::kRows, min(Tile::kRows, static_cast<int>(p.a.rows) - index * Tile::kRows)};
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    mma_tiles(const __grid_constant__ MmaParams p) {
  extern __shared__ __align__(128) std::byte shared_memory[];
  auto& results = *reinterpret_cast<typename Tile::Results*>(shared_memory);
  const int column_tile = p.band.divide(static_cast<int>(blockIdx.x));
  const int second = column_tile < p.projection_tiles ? 0 : 1;
  const Projection& projection = p.projections[second];
  const int column = (column_tile - second * p.projection_tiles) * Tile::kColumns;
  const int columns = min(Tile::kColumns, static_cast<int>(projection.out.columns) - column);
  ptx::wait_for_prior_kernels();
  const int blocks = p.list.blocks != nullptr ? *p.list.count : p.list.max_count;
#pragma unroll 1
  for (int index =
           static_cast<int>(blockIdx.y) * p.band.value + p.band.remainder(static_cast<int>(blockIdx.x));
       index < blocks; index += static_cast<int>(gridDim.y) * p.band.value) {
    const MmaPlace place{block_at<Tile>(p, index), column, columns};
    MmaSums<Tile> sums(place.block.rows);
    multiply_tile<Tile>(p, {p.a, p.a_scale, projection, place}, sums, shared_memory);
    __syncthreads();
    sums.write(results);
    __syncthreads();
    store_tile<Tile>(results, projection, place, p.aligned_out);
    __syncthreads();
  }
}

template <class Tile>
void launch_tile(const Product& product, const Schedule& schedule, const Launch& launch) {
  constexpr int kMaxBand = 8;
  // A list may be far shorter than its limit, so the grid is bounded and its blocks go on to later bands.
  constexpr int kGridBlocksPerSm = 32;
  static_assert(Tile::shared_bytes(kMmaStages) <= kPortableSharedBytes);
  const int row_blocks = product.list.max_count;
  MmaParams p{
      .a = product.a,
      .a_scale = product.a_scale,
      .list = product.list,
      .band = Divisor::of(ceil_div(row_blocks, ceil_div(row_blocks, kMaxBand))),
      .projection_tiles = ceil_div(static_cast<int>(product.projections[0].out.columns), Tile::kColumns),
      .k_blocks = gemm::Problem{.a = product.a}.k_blocks(),
      .stages = schedule.deep_ring ? kDeepMmaStages : kMmaStages,
      .aligned_out = std::ranges::all_of(product.projections, [](const Projection& projection) {
        return projection.out.rows_aligned(sizeof(uint4));
      })};
  std::ranges::copy(product.projections, p.projections);
  const int band_tiles = p.band.value * p.projection_tiles * static_cast<int>(product.projections.size());
  const int bands = std::min(ceil_div(row_blocks, p.band.value),
                             ceil_div(kGridBlocksPerSm * usable_sms(launch), band_tiles));
  launch_kernel<mma_tiles<Tile>>({dim3(band_tiles, bands), Tile::kThreads, Tile::shared_bytes(p.stages)},
                                 launch.stream, p);
}

template <class Input, std::size_t Index = 0>
void launch_input(const Product& product, const Schedule& schedule, const Launch& launch) {
  constexpr gemm::TileShape kShape = kMmaTiles[Index];
  if constexpr (Index + 1 < kMmaTiles.size()) {
    if (schedule.shape.max_rows != kShape.max_rows)
      return launch_input<Input, Index + 1>(product, schedule, launch);
  }
  launch_tile<MmaTile<Input, kShape.max_rows, kShape.columns, kShape.k_blocks>>(product, schedule, launch);
}

}  // namespace

void launch_mma_product(const Product& product, const Schedule& schedule, const Launch& launch) {
  if (product.a.dtype == DType::e4m3) return launch_input<E4m3>(product, schedule, launch);
  if (product.a.dtype == DType::bf16) return launch_input<Bf16>(product, schedule, launch);
  launch_input<F16>(product, schedule, launch);
}

}  // namespace samebits::grouped
