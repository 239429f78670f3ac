// The GEMM kernel of GPUs other than Hopper, for dense and grouped calls: cp.async, ldmatrix and mma.sync.
#include <algorithm>

#include "core/divisor.hpp"
#include "core/launch.cuh"
#include "ops/gemm/kernels/mma_loader.cuh"
#include "ops/gemm/kernels/mma_math.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::grouped {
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
