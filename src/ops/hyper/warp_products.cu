// The two projections for few rows. All of their weights fit in the GPU's shared memory at once, so both
// kernels load them while earlier kernels still run, and are left with little but their chains.
#include <algorithm>

#include "core/launch.cuh"
#include "ops/hyper/launches.hpp"
#include "ops/rows/octet.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace samebits::hyper {
namespace {

constexpr int kTall = 16;  // The rows of mma's first operand,
constexpr int kShort = 8;  // and of its second.
constexpr int kUpThreads = round_up(HyperMix::kMaxRank + kStreams, kWarpLanes);
static_assert(kWarpRows == kTall && kInjectColumns == kShort);

// Rows of 16-bit values in shared memory, padded so that eight of them cover all banks.
struct PaddedRows {
  std::byte* data;
  int depth;

  static SAMEBITS_HD int pitch(int depth) { return 2 * depth + 16; }
  [[nodiscard]] __device__ __forceinline__ std::byte* row(int index) const {
    return data + index * pitch(depth);
  }
};

// One chain of a b^T by a warp. The last row of each stands in for those that it lacks.
template <class Half>
__device__ __forceinline__ void chain(float (&sums)[4], PaddedRows a, int a_rows, PaddedRows b, int b_rows) {
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const std::byte* left = a.row(min(lane % kTall, a_rows - 1)) + lane / kTall * 16;
  const std::byte* right = b.row(min(lane % kShort, b_rows - 1)) + lane / kShort % 2 * 16;
#pragma unroll 10
  for (int offset = 0; offset < 2 * a.depth; offset += 32) {
    const ptx::Matrices pairs = ptx::load_matrices(right + offset);
    ptx::mma_16x8x16<Half>(sums, ptx::load_matrices(left + offset), pairs.pairs[0], pairs.pairs[1]);
  }
}

__device__ __forceinline__ void expect(ptx::Barrier& landed, int rows, int depth) {
  landed.init(1);
  landed.arrive_expecting(rows * depth * 2);
  ptx::publish_barriers();
}

// A warp takes 16 rows, one stream, and 8 rows of `down` or all of `inject`.
template <class Half>
__global__ void __launch_bounds__(kWarpLanes) down_by_warps(Mix mix) {
  extern __shared__ uint4 padded_rows[];
  __shared__ ptx::Barrier landed;
  ptx::allow_next_kernel();
  const int lane = static_cast<int>(threadIdx.x);
  const int first_row = static_cast<int>(blockIdx.x) * kTall;
  const int first_column = static_cast<int>(blockIdx.y) * kShort;
  const int stream = static_cast<int>(blockIdx.z);
  const int rows = min(kTall, static_cast<int>(mix.rows) - first_row);
  const bool is_inject = first_column == mix.rank;
  const int columns = is_inject ? kStreams : kShort;
  const PaddedRows weights{reinterpret_cast<std::byte*>(padded_rows), mix.width};
  const PaddedRows normed{weights.row(kShort), mix.width};
  if (lane == 0) expect(landed, rows + columns, mix.width);
  __syncwarp();

  if (!mix.constant_weights) ptx::wait_for_prior_kernels();
  if (lane < columns) {
    const Half* source = is_inject ? mix.inject.row<Half>(lane) : mix.down.row<Half>(first_column + lane);
    ptx::load_bytes(weights.row(lane), source + stream * mix.width, 2 * mix.width, landed);
  }
  ptx::wait_for_prior_kernels();
  if (lane < rows) {
    ptx::load_bytes(normed.row(lane), mix.normed.row<Half>(first_row + lane) + stream * mix.width,
                    2 * mix.width, landed);
  }
  landed.wait(0);
  __syncwarp();

  float sums[4] = {};
  chain<Half>(sums, normed, rows, weights, columns);
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const int row = lane / 4 + 4 * i;
    if (row >= rows) continue;
    *reinterpret_cast<float2*>(mix.sums_of(first_row + row, stream) + first_column + lane % 4 * 2) = {
        sums[i], sums[i + 1]};
  }
}

// Every block makes its rows' `low` for itself, a column to a thread, which is quicker than another launch.
template <class Half>
__device__ __forceinline__ void finish_gates(const Mix& mix, int first_row, int rows, PaddedRows low) {
  const int item = static_cast<int>(threadIdx.x);
  if (item >= mix.rank + (blockIdx.y == 0 ? mix.next_injection.columns : 0)) return;
  float parts[kShort][kStreams];
#pragma unroll
  for (int row = 0; row < kShort; ++row) {
    if (row == rows) break;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream)
      parts[row][stream] = mix.sums_of(first_row + row, stream)[item];
  }
#pragma unroll
  for (int row = 0; row < kShort; ++row) {
    if (row == rows) break;
    const float sum = sum_of_streams(parts[row]);
    if (item < mix.rank) {
      reinterpret_cast<Half*>(low.row(row))[item] = narrow<Half>(low_of(sum));
    } else {
      mix.next_injection.row<float>(first_row + row)[item - mix.rank] = injection_of(sum);
    }
  }
}

// A block takes 8 rows and 16 columns of the output, with a warp for each stream's logits.
template <class Half>
__global__ void __launch_bounds__(kUpThreads, 3) up_by_warps(Mix mix) {
  extern __shared__ uint4 padded_rows[];
  __shared__ ptx::Barrier landed;
  __shared__ float logits[kStreams][kShort][kTall];
  ptx::allow_next_kernel();
  const int thread = static_cast<int>(threadIdx.x);
  const int first_row = static_cast<int>(blockIdx.x) * kShort;
  const int first_column = static_cast<int>(blockIdx.y) * kTall;
  const int rows = min(kShort, static_cast<int>(mix.rows) - first_row);
  const PaddedRows weights{reinterpret_cast<std::byte*>(padded_rows), mix.rank};
  const PaddedRows low{weights.row(kStreams * kTall), mix.rank};
  if (thread == 0) expect(landed, kStreams * kTall, mix.rank);
  __syncthreads();

  const int row = thread / kTall;
  const int column = thread % kTall;
  if (!mix.constant_weights) ptx::wait_for_prior_kernels();
  if (thread < kStreams * kTall) {
    ptx::load_bytes(weights.row(thread), mix.up.row(thread / kTall * mix.width + first_column + column),
                    2 * mix.rank, landed);
  }
  ptx::wait_for_prior_kernels();
  Half normed[kStreams] = {};
  if (row < rows) {
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      normed[stream] = mix.normed.row<Half>(first_row + row)[stream * mix.width + first_column + column];
    }
  }
  finish_gates<Half>(mix, first_row, rows, low);
  landed.wait(0);
  __syncthreads();

  if (const int stream = thread / kWarpLanes; stream < kStreams) {
    float sums[4] = {};
    chain<Half>(sums, {weights.row(stream * kTall), mix.rank}, kTall, low, rows);
    const int lane = thread % kWarpLanes;
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[stream][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i];
  }
  __syncthreads();
  if (row >= rows) return;
  const auto logit = [&](int stream) { return logits[stream][row][column]; };
  store_float(mix.out.row(first_row + row), mix.out.dtype, first_column + column,
              gated_mean({logit(0), logit(1), logit(2), logit(3)},
                         {widen(normed[0]), widen(normed[1]), widen(normed[2]), widen(normed[3])}));
}

}  // namespace

void launch_warp_down(const Mix& mix, const Launch& launch) {
  const int tiles = mix.rank / kShort + (mix.inject.data != nullptr ? 1 : 0);
  const std::size_t rows = kShort + std::min<std::int64_t>(mix.rows, kTall);
  const Grid grid{.blocks = dim3(ceil_div(mix.rows, kTall), tiles, kStreams),
                  .threads = dim3(kWarpLanes),
                  .shared_bytes = rows * PaddedRows::pitch(mix.width)};
  if (mix.down.dtype == DType::f16) return launch_kernel<down_by_warps<F16>>(grid, launch.stream, mix);
  launch_kernel<down_by_warps<Bf16>>(grid, launch.stream, mix);
}

void launch_warp_up(const Mix& mix, const Launch& launch) {
  constexpr std::size_t kRows = kStreams * kTall + kShort;
  const Grid grid{.blocks = dim3(ceil_div(mix.rows, kShort), mix.width / kTall),
                  .threads = dim3(kUpThreads),
                  .shared_bytes = kRows * PaddedRows::pitch(mix.rank)};
  if (mix.down.dtype == DType::f16) return launch_kernel<up_by_warps<F16>>(grid, launch.stream, mix);
  launch_kernel<up_by_warps<Bf16>>(grid, launch.stream, mix);
}

}  // namespace samebits::hyper
