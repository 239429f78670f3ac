// The kernels of RMSNorm. A thread's octet is one chain of the order, and butterflies over adjacent lanes,
// then adjacent warps, are its tree. Absent columns add +0, which changes no sum of squares.
#include <bit>

#include "core/launch.cuh"
#include "ops/norm/kernels.hpp"
#include "ops/norm/order.hpp"
#include "ops/rows/octet.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/prefetch.cuh"

namespace samebits {
namespace {

static_assert(kNormChain == kOctet, "a thread sums one chain");

constexpr int kWarpColumns = kWarpLanes * kOctet;
constexpr int kShortRowThreads = 256;
constexpr int kMaxThreads = 1024;

// One thread's octet of one row, through the steps of the norm.
template <bool Vector>
class Share {
 public:
  __device__ __forceinline__ void place(const NormOperands& op, unsigned row, int column) {
    token_ = row / op.heads;
    head_ = row % op.heads;
    column_ = column;
    width_ = row < op.rows ? op.width : 0;
  }

  // Weights come from DRAM, while x has usually just been written and is still in L2.
  __device__ __forceinline__ void prefetch_weight(const NormOperands& op) const {
    if (column_ < width_) ptx::prefetch_to_l2(address_of(op.weight.row(0, head_), op.weight.dtype, column_));
  }

  __device__ __forceinline__ void start_loads(const NormOperands& op) {
    raw_x_ = load(op.x, width_);
    raw_other_ = load(op.delta, op.delta.data != nullptr ? width_ : 0);
  }

  // Adds the delta, and returns the chain's sum of squares.
  __device__ __forceinline__ float update_and_sum(const NormOperands& op) {
    x_ = widen(raw_x_, op.x.dtype);
    if (op.delta.data != nullptr) {
      const Octet delta = widen(raw_other_, op.delta.dtype);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) x_[i] += delta[i];
      store_octet<Vector>(op.x.row(token_, head_), DType::f32, column_, width_, x_);
    }
    raw_other_ = load(op.weight, width_);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) sum = fmaf(x_[i], x_[i], sum);
    return sum;
  }

  __device__ __forceinline__ void finish(const NormOperands& op, float inverse) {
    const Octet weight = widen(raw_other_, op.weight.dtype);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x_[i] = normalized(x_[i], inverse, weight[i]);
    store_octet<Vector>(op.out.row(token_, head_), op.out.dtype, column_, width_, x_);
  }

 private:
  __device__ __forceinline__ RawOctet load(const HeadRows& rows, int width) const {
    return load_raw<Vector>(rows.row(token_, head_), rows.dtype, column_, width);
  }

  unsigned token_;
  unsigned head_;
  int column_;
  int width_;  // Zero past the last row.
  RawOctet raw_x_;
  RawOctet raw_other_;  // The delta, and then the weight.
  Octet x_;
};

// The tree over each run of `lanes` lanes, a power of two. Every lane gets its run's sum.
__device__ __forceinline__ float tree_sum(float sum, int lanes = kWarpLanes) {
#pragma unroll
  for (int step = 1; step < kWarpLanes; step *= 2) {
    if (step < lanes) sum += __shfl_xor_sync(kAllLanes, sum, step);
  }
  return sum;
}

// 2^lane_bits lanes share a row, and each thread serves `Rows` rows.
template <int Rows, bool Vector>
__global__ void __launch_bounds__(kShortRowThreads) normalize_short_rows(NormOperands op, int lane_bits) {
  ptx::allow_next_kernel();
  const int lanes = 1 << lane_bits;
  Share<Vector> shares[Rows];
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    shares[i].place(op,
                    (blockIdx.x * Rows + i) * (kShortRowThreads >> lane_bits) + (threadIdx.x >> lane_bits),
                    (threadIdx.x & (lanes - 1)) * kOctet);
  }
  if (blockIdx.x == 0) shares[0].prefetch_weight(op);
  ptx::wait_for_prior_kernels();

  float sums[Rows];
#pragma unroll
  for (int i = 0; i < Rows; ++i) shares[i].start_loads(op);
#pragma unroll
  for (int i = 0; i < Rows; ++i) sums[i] = shares[i].update_and_sum(op);
#pragma unroll
  for (int i = 0; i < Rows; ++i)
    shares[i].finish(op, inverse_rms(tree_sum(sums[i], lanes), op.width, op.epsilon));
}

// A block takes a row, `Octets` octets to a thread.
template <int Octets, bool Vector>
__global__ void __launch_bounds__(kMaxThreads) normalize_long_row(NormOperands op) {
  static_assert(Octets <= 2, "the top of the tree is a single addition");
  __shared__ float warp_sums[Octets * kWarpLanes];
  ptx::allow_next_kernel();
  Share<Vector> shares[Octets];
#pragma unroll
  for (int i = 0; i < Octets; ++i) {
    shares[i].place(op, blockIdx.x, (i * blockDim.x + threadIdx.x) * kOctet);
    if (blockIdx.x == 0) shares[i].prefetch_weight(op);
  }
  const int warps = blockDim.x / kWarpLanes;
  const int lane = threadIdx.x % kWarpLanes;
  ptx::wait_for_prior_kernels();

#pragma unroll
  for (int i = 0; i < Octets; ++i) shares[i].start_loads(op);
#pragma unroll
  for (int i = 0; i < Octets; ++i) {
    const float sum = tree_sum(shares[i].update_and_sum(op));
    if (lane == 0) warp_sums[i * warps + threadIdx.x / kWarpLanes] = sum;
  }
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int i = 0; i < Octets; ++i) {
    const int warp = i * kWarpLanes + lane;
    total += tree_sum(warp < Octets * warps ? warp_sums[warp] : 0.0F);
  }
  const float inverse = inverse_rms(total, op.width, op.epsilon);
#pragma unroll
  for (int i = 0; i < Octets; ++i) shares[i].finish(op, inverse);
}

template <int Rows, bool Vector>
void launch_short(const RmsNorm& op, const Launch& launch) {
  const NormOperands operands = operands_of(op);
  const int lane_bits = std::bit_width(static_cast<unsigned>(ceil_div(operands.width, kOctet) - 1));
  const unsigned blocks = ceil_div(operands.rows, Rows * (kShortRowThreads >> lane_bits));
  launch_kernel<normalize_short_rows<Rows, Vector>>(
      {.blocks = dim3(blocks), .threads = dim3(kShortRowThreads)}, launch.stream, operands, lane_bits);
}

template <int Octets, bool Vector>
void launch_long(const RmsNorm& op, const Launch& launch) {
  const NormOperands operands = operands_of(op);
  const int threads = ceil_div(operands.width, Octets * kWarpColumns) * kWarpLanes;
  launch_kernel<normalize_long_row<Octets, Vector>>({.blocks = dim3(operands.rows), .threads = dim3(threads)},
                                                    launch.stream, operands);
}

template <int MaxWidth, bool Vector>
bool fits(const RmsNorm& op) {
  const NormOperands o = operands_of(op);
  return o.width <= MaxWidth && (!Vector || whole_aligned_octets(o.width, o.x, o.delta, o.weight, o.out));
}

static_assert(2 * kMaxThreads * kOctet == kMaxNormWidth, "the widest variant must take every row");

}  // namespace

std::span<const Variant<RmsNorm>> rms_norm_kernels() {
  static constexpr Variant<RmsNorm> kVariants[] = {
      {"warp", launch_short<2, true>, fits<kWarpColumns, true>},
      {"block", launch_long<1, true>, fits<kMaxThreads * kOctet, true>},
      {"block_two_octets", launch_long<2, true>, fits<kMaxNormWidth, true>},
      {"warp_scalar", launch_short<1, false>, fits<kWarpColumns, false>},
      {"block_scalar", launch_long<2, false>},
  };
  return kVariants;
}

}  // namespace samebits
