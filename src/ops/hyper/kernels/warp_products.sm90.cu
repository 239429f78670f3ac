// The two projections for few rows. All of their weights fit in the GPU's shared memory at once, so both
// kernels load them while earlier kernels still run, and are left with little but their chains.
//
//   down:  one warp, for 8 columns of one stream
//   up:    all warps make `low` --> warps 0-3: a stream's logits each --> warps 4-7: the gated mean
//
// Shared memory: [padded rows of weights] [padded rows of the normed stream, or of `low`], and up's logits.
// Barriers: `landed` counts the bulk copies' bytes, once. A __syncthreads() publishes rows that the block
// made itself, and numbered barrier 1 the logits.
#include <algorithm>

#include "core/launch.cuh"
#include "ops/hyper/kernels/launches.hpp"
#include "ops/hyper/kernels/stream_norm.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace samebits::hyper {
namespace {

constexpr int kTall = 16;  // The rows of mma's first operand,
constexpr int kShort = 8;  // and of its second.
constexpr int kUpThreads = round_up(HyperMix::kMaxRank + kStreams, kWarpLanes);
static_assert(kWarpRows == kTall && kInjectColumns == kShort, "a warp's tile is one mma");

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
  // The compiler loads two steps ahead, but only within one lap.
#pragma unroll 20
  for (int offset = 0; offset < 2 * a.depth; offset += 32) {
    const ptx::Matrices pairs = ptx::load_matrices(right + offset);
    ptx::mma_16x8x16<Half>(sums, ptx::load_matrices(left + offset), pairs.pairs[0], pairs.pairs[1]);
  }
}

// For the whole block. Racecheck wants a barrier between an init and even its own thread's arrival.
__device__ __forceinline__ void expect(ptx::Barrier& landed, int rows, int depth) {
  if (threadIdx.x == 0) {
    landed.init(1);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (threadIdx.x == 0) landed.arrive_expecting(rows * depth * 2);
}

// Norms a row's stream into `target`. The blocks of the first column tile keep it for the up projection.
template <class Half>
__device__ __forceinline__ void normalize_into(std::byte* target, const Mix& mix, int row, int stream) {
  normalize_streams<1, false>(mix, row, stream, [&](int, int column, const Vec8& normed) {
    if (column >= mix.width) return;
    const uint4 vec = narrow_vec<Half>(normed);
    reinterpret_cast<uint4*>(target)[column / kVecSize] = vec;
    if (blockIdx.y == 0) mix.normed.row<uint4>(row)[(stream * mix.width + column) / kVecSize] = vec;
  });
}

// A block takes one stream, and 8 rows of `down` or all of `inject`. Either it is one warp, with 16 rows of
// mix.normed, or it norms one row for itself.
template <class Half, bool Norms>
__global__ void __launch_bounds__(Norms ? kMaxNormThreads : kWarpLanes) down_by_warps(Mix mix) {
  extern __shared__ uint4 padded_rows[];
  __shared__ ptx::Barrier landed;
  ptx::allow_next_kernel();
  const int lane = static_cast<int>(threadIdx.x);
  const int first_row = static_cast<int>(blockIdx.x) * (Norms ? 1 : kTall);
  const int first_column = static_cast<int>(blockIdx.y) * kShort;
  const int stream = static_cast<int>(blockIdx.z);
  const int rows = Norms ? 1 : min(kTall, static_cast<int>(mix.rows) - first_row);
  const bool is_inject = first_column == mix.rank;
  const int columns = is_inject ? kStreams : kShort;
  const PaddedRows weights{reinterpret_cast<std::byte*>(padded_rows), mix.width};
  const PaddedRows normed{weights.row(kShort), mix.width};
  expect(landed, Norms ? columns : rows + columns, mix.width);

  if (!mix.constant_weights) ptx::wait_for_prior_kernels();
  if (lane < columns) {
    const Half* source = is_inject ? mix.inject.row<Half>(lane) : mix.down.row<Half>(first_column + lane);
    ptx::load_bytes(weights.row(lane), source + stream * mix.width, 2 * mix.width, landed);
  }
  __syncwarp();
  if constexpr (Norms) {
    normalize_into<Half>(normed.row(0), mix, first_row, stream);
    __syncthreads();
    if (blockIdx.y == 0 && threadIdx.x == blockDim.x - 1 && mix.update.y.data != nullptr) {
      mix.kept_injection.row<float>(first_row)[stream] = mix.update.injection.row<float>(first_row)[stream];
    }
    if (lane >= kWarpLanes) return;
  } else {
    ptx::wait_for_prior_kernels();
    if (lane < rows) {
      ptx::load_bytes(normed.row(lane), mix.normed.row<Half>(first_row + lane) + stream * mix.width,
                      2 * mix.width, landed);
    }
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

// Step 1 for a block's columns, by `threads` threads. It uses the kept injection, since the new one may be
// replacing the old meanwhile.
__device__ __forceinline__ void update_columns(const Mix& mix, int first_row, int rows, int first_column,
                                               int thread, int threads) {
  const Update& update = mix.update;
#pragma unroll 1
  for (int item = thread; item < rows * kStreams * kTall; item += threads) {
    const int row = first_row + item / (kStreams * kTall);
    const int stream = item / kTall % kStreams;
    const int column = first_column + item % kTall;
    float& x = update.stream(row, stream)[column];
    x = injected(x, mix.kept_injection.row<float>(row)[stream],
                 load_float(update.y.row(row), update.y.dtype, column));
  }
}

// A block takes 8 rows and 16 columns of the output, with a warp for each stream's logits.
template <class Half>
__global__ void __launch_bounds__(kUpThreads, 3) up_by_warps(Mix mix, bool updates) {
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
  expect(landed, kStreams * kTall, mix.rank);

  if (!mix.constant_weights) ptx::wait_for_prior_kernels();
  if (thread < kStreams * kTall) {
    ptx::load_bytes(weights.row(thread),
                    mix.up.row(thread / kTall * mix.width + first_column + thread % kTall), 2 * mix.rank,
                    landed);
  }
  ptx::wait_for_prior_kernels();
  finish_gates<Half>(mix, first_row, rows, low);
  landed.wait(0);
  __syncthreads();

  // Other warps than those of the chains wait for memory meanwhile.
  constexpr int kChainThreads = kStreams * kWarpLanes;
  constexpr int kMeetingThreads = kChainThreads + kShort * kTall;
  if (thread < kChainThreads) {
    const int stream = thread / kWarpLanes;
    const int lane = thread % kWarpLanes;
    float sums[4] = {};
    chain<Half>(sums, {weights.row(stream * kTall), mix.rank}, kTall, low, rows);
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[stream][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i];
    ptx::meet_numbered(1, kMeetingThreads);
  } else if (thread < kMeetingThreads) {
    const int row = (thread - kChainThreads) / kTall;
    const int column = thread % kTall;
    const Half* source = mix.normed.row<Half>(first_row + min(row, rows - 1)) + first_column + column;
    float normed[kStreams];
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) normed[stream] = widen(source[stream * mix.width]);
    ptx::meet_numbered(1, kMeetingThreads);
    if (row >= rows) return;
    const auto logit = [&](int stream) { return logits[stream][row][column]; };
    store_float(mix.out.row(first_row + row), mix.out.dtype, first_column + column,
                gated_mean({logit(0), logit(1), logit(2), logit(3)}, normed));
  } else if (updates) {
    update_columns(mix, first_row, rows, first_column, thread - kMeetingThreads,
                   kUpThreads - kMeetingThreads);
  }
}

template <class Half, bool Norms>
void launch_both(const Mix& mix, const Launch& launch) {
  constexpr std::int64_t kBlockRows = Norms ? 1 : kTall;
  const int tiles = mix.rank / kShort + (mix.inject.data != nullptr ? 1 : 0);
  const std::size_t down_rows = kShort + std::min(mix.rows, kBlockRows);
  launch_kernel<down_by_warps<Half, Norms>>({.blocks = dim3(ceil_div(mix.rows, kBlockRows), tiles, kStreams),
                                             .threads = dim3(Norms ? norm_threads(mix) : kWarpLanes),
                                             .shared_bytes = down_rows * PaddedRows::pitch(mix.width)},
                                            launch.stream, mix);
  constexpr std::size_t kUpRows = kStreams * kTall + kShort;
  launch_kernel<up_by_warps<Half>>({.blocks = dim3(ceil_div(mix.rows, kShort), mix.width / kTall),
                                    .threads = dim3(kUpThreads),
                                    .shared_bytes = kUpRows * PaddedRows::pitch(mix.rank)},
                                   launch.stream, mix, Norms && mix.update.y.data != nullptr);
}

}  // namespace

template <bool Norms>
void launch_warp_products(const Mix& mix, const Launch& launch) {
  mix.down.dtype == DType::f16 ? launch_both<F16, Norms>(mix, launch) : launch_both<Bf16, Norms>(mix, launch);
}

template void launch_warp_products<false>(const Mix&, const Launch&);
template void launch_warp_products<true>(const Mix&, const Launch&);

}  // namespace samebits::hyper
