// The down and inject projections for many rows. Block (x, y, z) runs stream z's chains for a tile of rows
// and columns, so that even tiles as wide as the whole projection fill the GPU, and the normed streams are
// read once.
//
//   warp 0: TMA, between its products --> stages --> each warpgroup: wgmma on 64 rows
//
// With two boxes, two blocks along x form a cluster, and each fetches half of the weights for both.
//
// Shared memory: [stages, each a k-block of rows, of `down` and of `inject`] [barriers].
// Barriers: a stage is `full` after one arrival and its bytes, and `empty` after each warp of the cluster.
#include "ops/hyper/kernels/k_blocks.cuh"
#include "ptx/stage_ring.cuh"

namespace samebits::hyper {
namespace {

struct DownMaps {
  CUtensorMap normed;
  CUtensorMap down;
  CUtensorMap inject;
};

template <class Tile>
struct DownMemory {
  struct KBlock {
    std::byte normed[Tile::kRows][kKBlockBytes];
    std::byte weights[Tile::kColumns + kInjectColumns][kKBlockBytes];
  };
  KBlock stages[Tile::kStages];
  ptx::StageBarriers barriers[Tile::kStages];
};

template <class Tile>
__device__ __forceinline__ void load_k_block(DownMemory<Tile>& memory, const DownMaps& maps, int width,
                                             int k_block) {
  auto& stage = memory.stages[k_block % Tile::kStages];
  ptx::Barrier& full = memory.barriers[k_block % Tile::kStages].full;
  const int k = static_cast<int>(blockIdx.z) * width * 2 + k_block * kKBlockBytes;
  const int box_row = static_cast<int>(blockIdx.x % Tile::kBoxes) * Tile::kBoxColumns;
  const ptx::BoxCorner corner{k, static_cast<int>(blockIdx.y) * Tile::kColumns + box_row, 0};
  full.arrive_expecting(sizeof(stage));
  ptx::load_box(stage.normed, maps.normed, {k, static_cast<int>(blockIdx.x) * Tile::kRows, 0}, full);
  ptx::load_box(stage.weights[Tile::kColumns], maps.inject, {k, 0, 0}, full);
  if constexpr (Tile::kBoxes == 1) {
    ptx::load_box(stage.weights, maps.down, corner, full);
  } else {
    ptx::multicast_box(stage.weights[box_row], maps.down, corner, full, (1 << Tile::kBoxes) - 1,
                       ptx::Eviction::normal);
  }
}

// The first `BoxColumns` are those of `down` from `first_column` on, and any others those of `inject`.
template <int BoxColumns, int Columns>
__device__ __forceinline__ void store_sums(const Mix& mix, ptx::Fragment<Columns>& sums, int first_row,
                                           int first_column) {
  sums.pin();
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + lane / 4 + 8 * half;
    if (row >= mix.rows) continue;
    float* target = mix.sums_of(row, static_cast<int>(blockIdx.z)) + lane % 4 * 2;
#pragma unroll
    for (int column = 0; column < Columns; column += 8) {
      const bool is_inject = column == BoxColumns;
      if (is_inject ? blockIdx.y > 0 : first_column + column >= mix.rank) continue;
      const float* pair = &sums.values[column / 2 + 2 * half];
      *reinterpret_cast<float2*>(target + (is_inject ? mix.rank : first_column + column)) = {pair[0],
                                                                                             pair[1]};
    }
  }
}

// The sums leave no registers for a loading warp, so the first warp loads between its products.
template <class Half, class Tile>
__global__ void __launch_bounds__(Tile::kWarpgroups* ptx::kWarpgroupThreads)
    down_by_tiles(const __grid_constant__ DownMaps maps, Mix mix) {
  static_assert(Tile::kBoxes <= 2, "there are sums for a first box and a last");
  static_assert(Tile::kRows == Tile::kWarpgroups * ptx::kWgmmaRows, "each warpgroup takes one wgmma's rows");
  static_assert(sizeof(DownMemory<Tile>) + kSwizzleBytes <= kMaxSharedBytes,
                "the stages must fit in shared memory");
  constexpr bool kShares = Tile::kBoxes > 1;
  constexpr int kLastBox = Tile::kColumns - Tile::kBoxColumns;
  auto& memory = shared_k_blocks<DownMemory<Tile>>();
  const int warp = warp_index();
  const unsigned lane = threadIdx.x % kWarpLanes;
  const int k_blocks = mix.width / kKBlockColumns;
  ptx::allow_next_kernel();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(maps.normed);
    ptx::prefetch_tensor_map(maps.down);
    ptx::prefetch_tensor_map(maps.inject);
    for (ptx::StageBarriers& barriers : memory.barriers) {
      barriers.full.init(1);
      barriers.empty.init(4 * Tile::kWarpgroups * Tile::kBoxes);
    }
    ptx::publish_barriers();
  }
  __syncthreads();
  if constexpr (kShares) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
  ptx::wait_for_prior_kernels();
  if (warp == 0 && ptx::elect_one()) {
#pragma unroll 1
    for (int k_block = 0; k_block < min(k_blocks, Tile::kStages); ++k_block)
      load_k_block(memory, maps, mix.width, k_block);
  }

  [[maybe_unused]] ptx::Fragment<Tile::kBoxColumns> first;
  ptx::Fragment<Tile::kBoxColumns + kInjectColumns> last;
  ptx::Stage stage;
  ptx::Stage previous;
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    memory.barriers[stage.index].full.wait(stage.lap);
    __syncwarp();
    const auto normed = ptx::SwizzledRows::at(memory.stages[stage.index].normed[warp / 4 * ptx::kWgmmaRows]);
    const auto weights = ptx::SwizzledRows::at(memory.stages[stage.index].weights);
    ptx::wgmma_fence();
    if constexpr (kShares) ptx::wgmma_k_block<Half>(first, normed, weights, k_block > 0);
    ptx::wgmma_k_block<Half>(last, normed, weights.skip_rows(kLastBox), k_block > 0);
    ptx::wgmma_commit();
    if (const int next = k_block - 1 + Tile::kStages; warp == 0 && k_block > 0 && next < k_blocks) {
      memory.barriers[previous.index].empty.wait(previous.lap);
      __syncwarp();
      if (ptx::elect_one()) load_k_block(memory, maps, mix.width, next);
    }
    __syncwarp();
    ptx::wgmma_wait<0>();
    if (lane < Tile::kBoxes && k_block + Tile::kStages < k_blocks) {
      ptx::arrive_at(ptx::cluster_address(&memory.barriers[stage.index].empty, lane));
    }
    previous = stage;
    stage.advance(Tile::kStages);
  }
  __syncwarp();

  // No block may end while a box that it asked for is still on its way to the other.
  if constexpr (kShares) ptx::cluster_arrive();
  const int first_row = static_cast<int>(blockIdx.x) * Tile::kRows + warp * 16;
  const int first_column = static_cast<int>(blockIdx.y) * Tile::kColumns;
  if constexpr (kShares) store_sums<Tile::kBoxColumns>(mix, first, first_row, first_column);
  store_sums<Tile::kBoxColumns>(mix, last, first_row, first_column + kLastBox);
  __syncwarp();
  if constexpr (kShares) ptx::cluster_wait();
}

}  // namespace

template <class Tile>
void launch_tile_down(const Mix& mix, const Launch& launch) {
  // Without an inject projection, rows of `down` stand in, and nothing reads their sums.
  const Matrix& inject = mix.inject.data != nullptr ? mix.inject : mix.down;
  const DownMaps maps{make_tensor_map(boxes_of(mix.normed, Tile::kRows, kKBlockBytes)),
                      make_tensor_map(boxes_of(mix.down, Tile::kBoxColumns, kKBlockBytes)),
                      make_tensor_map(boxes_of(inject, kInjectColumns, kKBlockBytes))};
  const Grid grid{.blocks = dim3(round_up(ceil_div(mix.rows, Tile::kRows), Tile::kBoxes),
                                 ceil_div(mix.rank, Tile::kColumns), kStreams),
                  .threads = dim3(Tile::kWarpgroups * ptx::kWarpgroupThreads),
                  .shared_bytes = sizeof(DownMemory<Tile>) + kSwizzleBytes,
                  .cluster = Tile::kBoxes};
  if (mix.down.dtype == DType::f16)
    return launch_kernel<down_by_tiles<F16, Tile>>(grid, launch.stream, maps, mix);
  launch_kernel<down_by_tiles<Bf16, Tile>>(grid, launch.stream, maps, mix);
}

template void launch_tile_down<NarrowTile>(const Mix&, const Launch&);
template void launch_tile_down<MediumTile>(const Mix&, const Launch&);
template void launch_tile_down<WideTile>(const Mix&, const Launch&);

}  // namespace samebits::hyper
