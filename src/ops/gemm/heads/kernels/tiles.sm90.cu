// HeadGemm on wgmma. A block takes one tile of one head, and blocks that share an SM hide each other's ends.
//
//   a thread: k-blocks of weights and of rows by TMA --> stages --> a warpgroup for each 64 rows
//
// Shared memory: [stages, each rows and then weights] [barriers].
// Barriers: a stage is `full` after the thread's arrival and its bytes, and `empty` after every math warp's.
#include <algorithm>

#include "core/gpu.hpp"
#include "core/launch.cuh"
#include "core/tensor_map.cuh"
#include "ops/gemm/heads/op.hpp"
#include "ops/rowwise/rows.hpp"
#include "ptx/dependent_launch.cuh"
#include "ptx/stage_ring.cuh"
#include "ptx/store_pairs.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits {
namespace {

constexpr int kKBlockBytes = 128;

struct Params {
  CUtensorMap a;  // [K, rows, heads]
  CUtensorMap b;  // [K, N, heads]
  HeadRows out;
  int rows;
  int columns;
  int k_blocks;
  int stages;
  int row_bytes;  // In a stage. wgmma may read on into the weights, for rows that are dropped.
};

constexpr int threads_for(int size) { return size / ptx::kWgmmaRows * ptx::kWarpgroupThreads + 32; }

template <class Half, int Size>
__device__ __forceinline__ void store(const Params& p, const ptx::Fragment<Size>& sums) {
  const auto first_column = static_cast<int>(blockIdx.x) * Size;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto row =
        static_cast<int>(blockIdx.y * Size + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + 8 * half;
    ptx::store_pairs<Half, Size>(p.out.row(row, blockIdx.z), p.out.dtype == DType::f32, first_column,
                                 row < p.rows ? p.columns : 0,
                                 [&](int piece, int i) { return sums.values[4 * piece + 2 * half + i]; });
  }
}

// The grid is [tiles of columns, tiles of rows, heads].
template <class Half, int Size>
__global__ void __launch_bounds__(threads_for(Size), 2)
    multiply_head_tiles(const __grid_constant__ Params p) {
  constexpr int kMathWarps = threads_for(Size) / 32 - 1;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const int stage_bytes = p.row_bytes + Size * kKBlockBytes;
  auto* barriers = reinterpret_cast<ptx::StageBarriers*>(shared_memory + p.stages * stage_bytes);
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);
  const auto column = static_cast<int>(blockIdx.x) * Size;
  const auto head = static_cast<int>(blockIdx.z);
  ptx::allow_next_kernel();
  if (static_cast<int>(threadIdx.x) < p.stages) {
    barriers[threadIdx.x].full.init(1);
    barriers[threadIdx.x].empty.init(kMathWarps);
    ptx::publish_barriers();
  }
  __syncthreads();

  ptx::Stage at;
  if (warp == kMathWarps) {
    if (!ptx::elect_one()) return;
    ptx::prefetch_tensor_map(p.a);
#pragma unroll 1
    for (int block = 0; block < p.stages && blockIdx.y == 0; ++block)
      ptx::prefetch_box(p.b, {block * kKBlockBytes, column, head});
    ptx::wait_for_prior_kernels();
#pragma unroll 1
    for (int block = 0; block < p.k_blocks; ++block, at.advance(p.stages)) {
      std::byte* stage = shared_memory + at.index * stage_bytes;
      ptx::Barrier& full = barriers[at.index].full;
      barriers[at.index].empty.wait(at.lap ^ 1);
      ptx::load_box(stage, p.a, {block * kKBlockBytes, static_cast<int>(blockIdx.y) * Size, head}, full);
      ptx::load_box(stage + p.row_bytes, p.b, {block * kKBlockBytes, column, head}, full,
                    gridDim.y == 1 ? ptx::Eviction::first : ptx::Eviction::normal);
      full.arrive_expecting(stage_bytes);
    }
    return;
  }

  ptx::Fragment<Size> sums = {};
  ptx::wait_for_prior_kernels();
#pragma unroll 1
  for (int block = 0, held = 0; block < p.k_blocks; ++block, held = at.index, at.advance(p.stages)) {
    const auto stage = ptx::SwizzledRows::at(shared_memory + at.index * stage_bytes);
    barriers[at.index].full.wait(at.lap);
    sums.pin();
    ptx::wgmma_fence();
    ptx::wgmma_k_block<Half>(sums, stage.skip_rows(warp / 4 * ptx::kWgmmaRows), stage + p.row_bytes, true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (block > 0 && ptx::elect_one()) barriers[held].empty.arrive();
  }
  ptx::wgmma_wait<0>();
  sums.pin();
  store<Half>(p, sums);
}

// An axis of one element may have any stride.
CUtensorMap map_of(const TensorView& view, int row_axis, int box_rows) {
  const auto size = [&](int axis) { return static_cast<std::uint64_t>(view.shape[axis]); };
  const auto stride = [&](int axis) {
    return static_cast<std::uint64_t>(view.shape[axis] > 1 ? view.strides[axis] * 2 : 16);
  };
  return make_tensor_map({view.data,
                          {size(2) * 2, size(row_axis), size(1 - row_axis)},
                          {stride(row_axis), stride(1 - row_axis)},
                          {kKBlockBytes, static_cast<std::uint32_t>(box_rows), 1}});
}

}  // namespace

bool fits_head_tiles(const HeadGemm& op) {
  const auto has_strides = [](const TensorView& view) {
    return (view.shape[0] == 1 || view.strides[0] > 0) && (view.shape[1] == 1 || view.strides[1] > 0);
  };
  constexpr std::int64_t kMostRows = std::int64_t{ptx::kWgmmaRows} * 0xFFFF;
  return op.b.shape[2] > 0 && op.a.shape[0] <= kMostRows && has_strides(op.a) && has_strides(op.b);
}

template <int Size>
void launch_head_tiles(const HeadGemm& op, const Launch& launch) {
  const auto rows = static_cast<int>(op.a.shape[0]);
  const int box_rows = std::min(Size, round_up(rows, 8));
  const auto k_blocks = static_cast<int>(ceil_div(op.b.shape[2] * 2, kKBlockBytes));
  const int stage_bytes = (box_rows + Size) * kKBlockBytes + static_cast<int>(sizeof(ptx::StageBarriers));
  const int stages = std::min(k_blocks, static_cast<int>(kMaxSharedBytes / 2 - 1024) / stage_bytes);
  const Params p{map_of(op.a, 0, box_rows),
                 map_of(op.b, 1, Size),
                 as_head_rows(op.out),
                 rows,
                 static_cast<int>(op.b.shape[1]),
                 k_blocks,
                 stages,
                 box_rows * kKBlockBytes};
  const Grid grid{dim3(ceil_div(p.columns, Size), ceil_div(rows, Size), op.b.shape[0]),
                  dim3(threads_for(Size)), static_cast<std::size_t>(stages) * stage_bytes};
  if (op.a.dtype == DType::bf16) {
    launch_kernel<multiply_head_tiles<Bf16, Size>>(grid, launch.stream, p);
  } else {
    launch_kernel<multiply_head_tiles<F16, Size>>(grid, launch.stream, p);
  }
}

template void launch_head_tiles<64>(const HeadGemm&, const Launch&);
template void launch_head_tiles<128>(const HeadGemm&, const Launch&);

}  // namespace samebits
