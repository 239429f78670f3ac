// The up projection for many rows, with the gated mean in its epilogue. A block keeps the weights of 40
// output columns, for all four streams, and its warpgroups each walk down the rows on their own, so that one
// has the tensor cores while the others compute sigmoids.
#include <algorithm>

#include "ops/hyper/kernels/k_blocks.cuh"
#include "ptx/async_copy.cuh"

namespace samebits::hyper {
namespace {

constexpr int kWarpgroups = 3;
constexpr int kThreads = kWarpgroups * ptx::kWarpgroupThreads;
constexpr int kMaxSlabs = ceil_div(HyperMix::kMaxRank, kSlabColumns);
constexpr int kRows = ptx::kWgmmaRows;

// Each of the four threads of a row takes an octet of the first columns, and a pair of the rest.
constexpr int kOctetColumns = 4 * kOctet;
constexpr int kColumns = kOctetColumns + 4 * 2;
constexpr int kPairs = kColumns / 8;

using Logits = ptx::Fragment<kStreams * kColumns>;

struct UpMemory {
  std::byte weights[kMaxSlabs][kStreams * kColumns][kSlabBytes];
  std::byte low[kWarpgroups][kMaxSlabs][kRows][kSlabBytes];
  ptx::Barrier landed[kWarpgroups];
};
static_assert(sizeof(UpMemory) + kSwizzleBytes <= kMaxSharedBytes);

// wgmma deals out its columns in pairs, so the weights' rows are permuted to make four pairs an octet.
__device__ __forceinline__ int column_at(int place) {
  return place < kOctetColumns ? place % 8 / 2 * kOctet + place / 8 * 2 + place % 2 : place;
}

__device__ __forceinline__ void start_loading_weights(UpMemory& memory, const Mix& mix, int slabs) {
  constexpr int kChunks = kSlabBytes / 16;
  const int chunk = static_cast<int>(threadIdx.x % kChunks);
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x / kChunks); row < kStreams * kColumns;
       row += kThreads / kChunks) {
    const int column =
        min(static_cast<int>(blockIdx.x) * kColumns + column_at(row % kColumns), mix.width - 1);
    const auto* source = mix.up.row<std::uint16_t>(row / kColumns * mix.width + column);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      const int k = slab * kSlabColumns + chunk * kOctet;
      const bool inside = k < mix.rank;
      ptx::copy_16_async(&memory.weights[slab][row][(chunk ^ (row % 8)) * 16], source + (inside ? k : 0),
                         inside ? 16 : 0);
    }
  }
}

// A thread's columns of one row of the normed streams.
template <class Half>
class RowShare {
 public:
  // What lies outside the matrix is read from its edge, and never stored.
  __device__ __forceinline__ void load(const Mix& mix, int row) {
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const Half* source = start_of(mix, row, stream);
      const uint4 octet = *reinterpret_cast<const uint4*>(source + min(octet_column(), mix.width - kOctet));
      pairs_[stream][0] = octet.x;
      pairs_[stream][1] = octet.y;
      pairs_[stream][2] = octet.z;
      pairs_[stream][3] = octet.w;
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
    Octet octet;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) octet[i] = mean_at(i);
    const float left = mean_at(kOctet);
    const float right = mean_at(kOctet + 1);
    const int width = row < mix.rows ? mix.width : 0;
    store_octet<true>(mix.out.row(row), mix.out.dtype, octet_column(), width, octet);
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
  static __device__ __forceinline__ int octet_column() { return first_column() + quad_lane() * kOctet; }
  static __device__ __forceinline__ int pair_column() {
    return first_column() + kOctetColumns + quad_lane() * 2;
  }
  static __device__ __forceinline__ const Half* start_of(const Mix& mix, int row, int stream) {
    return mix.normed.row<Half>(min(row, static_cast<int>(mix.rows) - 1)) + stream * mix.width;
  }

  std::uint32_t pairs_[kStreams][kPairs];
};

template <class Half>
__global__ void __launch_bounds__(kThreads)
    up_by_tiles(const __grid_constant__ CUtensorMap low_map, Mix mix) {
  auto& memory = shared_slabs<UpMemory>();
  const int warp = warp_index();
  const int group = warp / 4;
  const int slabs = ceil_div(mix.rank, kSlabColumns);
  const int stride = static_cast<int>(gridDim.y) * kWarpgroups * kRows;
  const int thread_row = warp % 4 * 16 + static_cast<int>(threadIdx.x % kWarpLanes / 4);
  ptx::Barrier& landed = memory.landed[group];
  const auto load_low = [&](int first_row) {
    if (warp % 4 == 0 && first_row < mix.rows && ptx::elect_one()) {
      landed.arrive_expecting(slabs * kRows * kSlabBytes);
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab) {
        ptx::load_box(memory.low[group][slab], low_map, {slab * kSlabBytes, first_row, 0}, landed);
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
  start_loading_weights(memory, mix, slabs);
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
    RowShare<Half> shares[2];
    shares[0].load(mix, row);
    shares[1].load(mix, row + 8);
    RowShare<Half>::prefetch(mix, row + stride);
    RowShare<Half>::prefetch(mix, row + stride + 8);
    landed.wait(lap);
    __syncwarp();
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      ptx::wgmma_fence();
      ptx::wgmma_slab<Half>(logits, ptx::SwizzledRows::at(memory.low[group][slab]),
                            ptx::SwizzledRows::at(memory.weights[slab]), slab > 0);
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
    logits.pin();
    ptx::sync_numbered<ptx::kWarpgroupThreads>(1 + group);
    load_low(first_row + stride);
    shares[0].finish(mix, row, logits, 0);
    shares[1].finish(mix, row + 8, logits, 1);
  }
}

}  // namespace

void launch_tile_up(const Mix& mix, const Launch& launch) {
  const int across = ceil_div(mix.width, kColumns);
  const auto down = std::clamp<std::int64_t>(usable_sms(launch) / across, 1, ceil_div(mix.rows, kRows));
  const Grid grid{.blocks = dim3(across, down),
                  .threads = dim3(kThreads),
                  .shared_bytes = sizeof(UpMemory) + kSwizzleBytes};
  const CUtensorMap low_map = make_tensor_map(boxes_of(mix.low, kRows, kSlabBytes));
  if (mix.up.dtype == DType::f16) return launch_kernel<up_by_tiles<F16>>(grid, launch.stream, low_map, mix);
  launch_kernel<up_by_tiles<Bf16>>(grid, launch.stream, low_map, mix);
}

}  // namespace samebits::hyper
