// The up projection for many rows, with the gated mean in its epilogue. A block keeps the weights of 40
// output columns, for all four streams. Its three warpgroups each walk down the rows on their own, 64 at a
// time, so that one has the tensor cores while the others compute sigmoids.
//
//   a warpgroup:  wait for `low` --> wgmma --> ask for the next `low` --> gates, mean and store
//
// Shared memory: [the weights] [each warpgroup's rows of `low`] [each warpgroup's `landed`].
// Barriers: a __syncthreads() publishes the weights. Then `landed` counts the bytes of `low`, and numbered
// barrier 1 + g says that warpgroup g has read them.
#include <algorithm>

#include "ops/hyper/kernels/k_blocks.cuh"
#include "ptx/async_copy.cuh"

namespace samebits::hyper {
namespace {

constexpr int kWarpgroups = 3;
constexpr int kThreads = kWarpgroups * ptx::kWarpgroupThreads;
constexpr int kMaxKBlocks = ceil_div(HyperMix::kMaxRank, kKBlockColumns);
constexpr int kRows = ptx::kWgmmaRows;

// Each of the four threads of a row takes a vector of the first columns, and a pair of the rest.
constexpr int kVecColumns = 4 * kVecSize;
constexpr int kColumns = kVecColumns + 4 * 2;
constexpr int kPairs = kColumns / 8;

using Logits = ptx::Fragment<kStreams * kColumns>;

struct UpMemory {
  std::byte weights[kMaxKBlocks][kStreams * kColumns][kKBlockBytes];
  std::byte low[kWarpgroups][kMaxKBlocks][kRows][kKBlockBytes];
  ptx::Barrier landed[kWarpgroups];
};
static_assert(sizeof(UpMemory) + kSwizzleBytes <= kMaxSharedBytes,
              "all of the rank must fit in shared memory");

// wgmma deals out its columns in pairs, so the weights' rows are permuted to make four pairs a vector.
__device__ __forceinline__ int column_at(int place) {
  return place < kVecColumns ? place % 8 / 2 * kVecSize + place / 8 * 2 + place % 2 : place;
}

__device__ __forceinline__ void start_loading_weights(UpMemory& memory, const Mix& mix, int k_blocks) {
  constexpr int kChunks = kKBlockBytes / 16;
  const int chunk = static_cast<int>(threadIdx.x % kChunks);
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x / kChunks); row < kStreams * kColumns;
       row += kThreads / kChunks) {
    const int column =
        min(static_cast<int>(blockIdx.x) * kColumns + column_at(row % kColumns), mix.width - 1);
    const auto* source = mix.up.row<std::uint16_t>(row / kColumns * mix.width + column);
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      const int k = k_block * kKBlockColumns + chunk * kVecSize;
      const bool inside = k < mix.rank;
      ptx::copy_16_async(&memory.weights[k_block][row][(chunk ^ (row % 8)) * 16], source + (inside ? k : 0),
                         inside ? 16 : 0);
    }
  }
}

// A thread's columns of one row of the normed streams.
template <class Half>
class RowFragment {
 public:
  // What lies outside the matrix is read from its edge, and never stored.
  __device__ __forceinline__ void load(const Mix& mix, int row) {
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const Half* source = start_of(mix, row, stream);
      const uint4 vec = *reinterpret_cast<const uint4*>(source + min(vec_column(), mix.width - kVecSize));
      pairs_[stream][0] = vec.x;
      pairs_[stream][1] = vec.y;
      pairs_[stream][2] = vec.z;
      pairs_[stream][3] = vec.w;
      pairs_[stream][4] = *reinterpret_cast<const std::uint32_t*>(source + min(pair_column(), mix.width - 2));
    }
  }

  // Beside this much shared memory, L1 has room for few loads in flight, so they should not wait for DRAM.
  static __device__ __forceinline__ void prefetch(const Mix& mix, int row) {
    const Half* source = start_of(mix, row, quad_lane());
    ptx::prefetch_to_l2(source + first_column());
    ptx::prefetch_to_l2(source + min(first_column() + kColumns, mix.width) - 1);
  }

  // `half` is 0 for the upper of the thread's two rows.
  __device__ __forceinline__ void finish(const Mix& mix, int row, const Logits& logits, int half) const {
    const auto mean_at = [&](int i) {
      float gates[kStreams];
      float normed[kStreams];
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        gates[stream] = logits.values[4 * (stream * kPairs + i / 2) + 2 * half + i % 2];
        normed[stream] = widen(Half{static_cast<std::uint16_t>(pairs_[stream][i / 2] >> (i % 2 * 16))});
      }
      return gated_mean(gates, normed);
    };
    Vec8 vec;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) vec[i] = mean_at(i);
    const float left = mean_at(kVecSize);
    const float right = mean_at(kVecSize + 1);
    const int width = row < mix.rows ? mix.width : 0;
    store_vec<true>(mix.out.row(row), mix.out.dtype, vec_column(), width, vec);
    if (pair_column() >= width) return;
    if (mix.out.dtype == DType::f32) {
      mix.out.row<float2>(row)[pair_column() / 2] = {narrow<float>(left), narrow<float>(right)};
    } else {
      mix.out.row<std::uint32_t>(row)[pair_column() / 2] =
          mix.out.dtype == DType::bf16 ? narrow_pair<Bf16>(left, right) : narrow_pair<F16>(left, right);
    }
  }

 private:
  static __device__ __forceinline__ int quad_lane() { return static_cast<int>(threadIdx.x % 4); }
  static __device__ __forceinline__ int first_column() { return static_cast<int>(blockIdx.x) * kColumns; }
  static __device__ __forceinline__ int vec_column() { return first_column() + quad_lane() * kVecSize; }
  static __device__ __forceinline__ int pair_column() {
    return first_column() + kVecColumns + quad_lane() * 2;
  }
  static __device__ __forceinline__ const Half* start_of(const Mix& mix, int row, int stream) {
    return mix.normed.row<Half>(min(row, static_cast<int>(mix.rows) - 1)) + stream * mix.width;
  }

  std::uint32_t pairs_[kStreams][kPairs];
};

template <class Half>
__global__ void __launch_bounds__(kThreads)
    up_by_tiles(const __grid_constant__ CUtensorMap low_map, Mix mix) {
  auto& memory = shared_k_blocks<UpMemory>();
  const int warp = warp_index();
  const int group = warp / 4;
  const int k_blocks = ceil_div(mix.rank, kKBlockColumns);
  const int stride = static_cast<int>(gridDim.y) * kWarpgroups * kRows;
  const int thread_row = warp % 4 * 16 + static_cast<int>(threadIdx.x % kWarpLanes / 4);
  ptx::Barrier& landed = memory.landed[group];
  const auto load_low = [&](int first_row) {
    if (warp % 4 == 0 && first_row < mix.rows && ptx::elect_one()) {
      landed.arrive_expecting(k_blocks * kRows * kKBlockBytes);
#pragma unroll 1
      for (int k_block = 0; k_block < k_blocks; ++k_block) {
        ptx::load_box(memory.low[group][k_block], low_map, {k_block * kKBlockBytes, first_row, 0}, landed);
      }
    }
    __syncwarp();
  };

  ptx::allow_next_kernel();
  if (threadIdx.x % ptx::kWarpgroupThreads == 0) {
    ptx::prefetch_tensor_map(low_map);
    landed.init(1);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (!mix.constant_weights) ptx::wait_for_prior_kernels();
  start_loading_weights(memory, mix, k_blocks);
  ptx::wait_for_prior_kernels();
  int first_row = static_cast<int>(group * gridDim.y + blockIdx.y) * kRows;
  load_low(first_row);
  ptx::wait_for_all_copies();
  ptx::publish_to_async_readers();
  __syncthreads();

  Logits logits;
#pragma unroll 1
  for (std::uint32_t lap = 0; first_row < mix.rows; first_row += stride, lap ^= 1) {
    const int row = first_row + thread_row;
    RowFragment<Half> fragments[2];
    fragments[0].load(mix, row);
    fragments[1].load(mix, row + 8);
    RowFragment<Half>::prefetch(mix, row + stride);
    RowFragment<Half>::prefetch(mix, row + stride + 8);
    landed.wait(lap);
    __syncwarp();
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      ptx::wgmma_fence();
      ptx::wgmma_k_block<Half>(logits, ptx::SwizzledRows::at(memory.low[group][k_block]),
                               ptx::SwizzledRows::at(memory.weights[k_block]), k_block > 0);
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
    logits.pin();
    ptx::sync_numbered<ptx::kWarpgroupThreads>(1 + group);
    load_low(first_row + stride);
    fragments[0].finish(mix, row, logits, 0);
    fragments[1].finish(mix, row + 8, logits, 1);
  }
}

}  // namespace

void launch_tile_up(const Mix& mix, const Launch& launch) {
  const int across = ceil_div(mix.width, kColumns);
  const auto down = std::clamp<std::int64_t>(usable_sms(launch) / across, 1, ceil_div(mix.rows, kRows));
  const Grid grid{.blocks = dim3(across, down),
                  .threads = dim3(kThreads),
                  .shared_bytes = sizeof(UpMemory) + kSwizzleBytes};
  const CUtensorMap low_map = make_tensor_map(boxes_of(mix.low, kRows, kKBlockBytes));
  if (mix.up.dtype == DType::f16) return launch_kernel<up_by_tiles<F16>>(grid, launch.stream, low_map, mix);
  launch_kernel<up_by_tiles<Bf16>>(grid, launch.stream, low_map, mix);
}

}  // namespace samebits::hyper
