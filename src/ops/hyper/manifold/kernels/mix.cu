// ManifoldMix in two launches.
//
//   join_and_project  A block takes one run of some rows, eight at a time. Each warp works out one row's new
//                     streams, a vector to a lane. It then sums all eight with three rows of the projection,
//                     which it keeps in registers.
//   read_streams      Each warp adds a row's runs. One then makes the next gates, with the matrix in 16
//                     lanes, and the others each read a run.
#include <algorithm>

#include "core/launch.cuh"
#include "ops/hyper/manifold/op.hpp"
#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::manifold {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kSums = kLogits + 1;  // Of a run. The last is that of its squares.
static_assert(kRun == kWarpLanes * kVecSize && kLogits % kWarps == 0);

__device__ __forceinline__ Vec8 load_f32(const float* row, int column, int width) {
  return widen(load_raw<true>(row, DType::f32, column, width), DType::f32);
}

// A lane's part of a row before it is joined.
struct OldRow {
  __device__ __forceinline__ void load(const Call& call, std::int64_t row, int column) {
    const int width = row < call.out.rows ? call.width : 0;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream)
      x[stream] = load_f32(call.stream(row, stream), column, width);
    if (call.y.data == nullptr) return;
    y = load_raw<true>(call.y.row(row), call.y.dtype, column, width);
    const unsigned lane = threadIdx.x % kWarpLanes;
    if (width > 0 && lane < ManifoldMix::kGates) gate = call.gates.row<const float>(row)[lane];
  }

  // For a whole warp.
  __device__ __forceinline__ void join(const Call& call, std::int64_t row, int column) {
    float gates[ManifoldMix::kGates];
#pragma unroll
    for (int i = 0; i < ManifoldMix::kGates; ++i) gates[i] = __shfl_sync(kAllLanes, gate, i);
    if (column >= call.width) return;
    const Vec8 output = widen(y, call.y.dtype);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const float old[kStreams] = {x[0][i], x[1][i], x[2][i], x[3][i]};
#pragma unroll
      for (int to = 0; to < kStreams; ++to)
        x[to][i] = joined(gates, to, output[i], [&](int from) { return old[from]; });
    }
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream)
      store_vec<true>(call.stream(row, stream), DType::f32, column, call.width, x[stream]);
  }

  Vec8 x[kStreams];
  RawVec8 y{};
  float gate = 0;
};

// The grid is [runs, pieces].
__global__ void __launch_bounds__(kThreads, 1)
    join_and_project(const __grid_constant__ Call call, float* sums) {
  constexpr int kWarpLogits = kLogits / kWarps;
  constexpr int kFours = kStreams * kVecSize / 4;
  __shared__ float4 rows[kWarps][kFours][kWarpLanes];
  ptx::allow_next_kernel();
  const int lane = static_cast<int>(threadIdx.x) % kWarpLanes;
  const int warp = static_cast<int>(threadIdx.x) / kWarpLanes;
  const int column = static_cast<int>(blockIdx.x) * kRun + lane * kVecSize;
  Vec8 weights[kWarpLogits][kStreams];
#pragma unroll
  for (int i = 0; i < kWarpLogits * kStreams; ++i) {
    const int logit = i / kStreams * kWarps + warp;
    weights[i / kStreams][i % kStreams] =
        load_f32(call.projection.row<const float>(logit) + i % kStreams * call.width, column,
                 logit < call.logits() ? call.width : 0);
  }
  ptx::wait_for_prior_kernels();

  const auto sums_of = [&](std::int64_t row) { return sums + (row * gridDim.x + blockIdx.x) * kSums; };
  const std::int64_t stride = std::int64_t{gridDim.y} * kWarps;
  OldRow own;
  own.load(call, blockIdx.y * kWarps + warp, column);
#pragma unroll 1
  for (std::int64_t first = blockIdx.y * kWarps; first < call.out.rows; first += stride) {
    const auto count = static_cast<int>(min(call.out.rows - first, std::int64_t{kWarps}));
    if (warp < count) {
      if (call.y.data != nullptr) own.join(call, first + warp, column);
      float chain = 0;
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float* x = &own.x[i / 2][i % 2 * 4];
        rows[warp][i][lane] = {x[0], x[1], x[2], x[3]};
#pragma unroll
        for (int j = 0; j < 4; ++j) chain = fmaf(x[j], x[j], chain);
      }
      const float squares = tree_over_lanes(chain);
      if (lane == 0) sums_of(first + warp)[kLogits] = squares;
    }
    own.load(call, first + stride + warp, column);
    __syncthreads();
#pragma unroll 2
    for (int row = 0; row < count; ++row) {
      float chains[kWarpLogits] = {};
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 four = rows[row][i][lane];
        const float x[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4 * kWarpLogits; ++j) {
          float& chain = chains[j % kWarpLogits];
          chain =
              fmaf(x[j / kWarpLogits], weights[j % kWarpLogits][i / 2][i % 2 * 4 + j / kWarpLogits], chain);
        }
      }
#pragma unroll
      for (int i = 0; i < kWarpLogits; ++i) {
        const float sum = tree_over_lanes(chains[i]);
        if (lane == 0) sums_of(first + row)[i * kWarps + warp] = sum;
      }
    }
    __syncthreads();
  }
}

// For a whole warp. Each run of 16 lanes holds a matrix, row by row.
__device__ __forceinline__ float mixing_matrix(const Call& call, float logit) {
  const auto sum_of = [](float value, int step) {
    value += __shfl_xor_sync(kAllLanes, value, step);
    return value + __shfl_xor_sync(kAllLanes, value, 2 * step);
  };
  float top = fmaxf(logit, __shfl_xor_sync(kAllLanes, logit, 1));
  top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
  float value = elementary::exp(logit - top);
#pragma unroll 1
  for (int round = 0; round < call.rounds; ++round) {
    const float of_row = sum_of(value, 1);
    value = round == 0 ? value / of_row + call.epsilon : value / (of_row + call.epsilon);
    value /= sum_of(value, kStreams) + call.epsilon;
  }
  return value;
}

// For a whole warp. Lane j gets logit j.
__device__ __forceinline__ float logit_of(const Call& call, const float* row_sums, int lane) {
  constexpr int kAtOnce = 16;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < call.runs(); first += kAtOnce) {
    float parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      parts[i] = first + i < call.runs() && lane < kSums ? row_sums[(first + i) * kSums + lane] : 0;
#pragma unroll
    for (const float part : parts) sum += part;
  }
  const float squares = __shfl_sync(kAllLanes, sum, kLogits);
  return lane < call.logits() ? call.logit(lane, sum, squares) : 0.0F;
}

// The first `gating` blocks make gates, which takes longest. The others start with the rows that are still in
// L2.
__global__ void __launch_bounds__(kThreads)
    read_streams(const __grid_constant__ Call call, const float* sums, unsigned gating) {
  ptx::allow_next_kernel();
  const auto lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const auto warp = static_cast<int>(threadIdx.x / kWarpLanes);
  const bool makes_gates = blockIdx.x < gating;
  const unsigned pieces = ceil_div(call.runs(), kWarps);
  const std::int64_t row =
      makes_gates ? blockIdx.x * kWarps + warp : call.out.rows - 1 - (blockIdx.x - gating) / pieces;
  const auto column = static_cast<int>((blockIdx.x - gating) % pieces * kThreads + threadIdx.x) * kVecSize;
  if (row >= call.out.rows) return;
  if (lane < call.logits()) ptx::prefetch_to_l2(call.base + lane), ptx::prefetch_to_l2(call.scale);
  ptx::wait_for_prior_kernels();

  Vec8 x[kStreams];
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream)
    x[stream] = load_f32(call.stream(row, stream), column, makes_gates ? 0 : call.width);
  const float logit = logit_of(call, sums + row * call.runs() * kSums, lane);
  if (makes_gates) {
    constexpr int kSquare = kStreams * kStreams;
    auto* gates = call.gates.row<float>(row);
    if (lane / kStreams == 1) gates[lane - kStreams] = write_gate(logit);
    const float value = mixing_matrix(call, __shfl_sync(kAllLanes, logit, 2 * kStreams + lane % kSquare));
    if (lane < kSquare) gates[kStreams + lane] = narrow<float>(value);
    return;
  }

  const float gate = call.logits() > 0 ? call.read_gate(logit) : 0.25F;
  Vec8 sum = filled_vec(0);
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    const float read = __shfl_sync(kAllLanes, gate, stream);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) sum[i] = fmaf(read, x[stream][i], sum[i]);
  }
  store_vec<true>(call.out.row(row), DType::f32, column, call.width, sum);
}

void launch_mix(const ManifoldMix& op, const Launch& launch) {
  const Call call(op);
  auto* sums = reinterpret_cast<float*>(launch.workspace.data());
  const std::int64_t batches = ceil_div(call.out.rows, kWarps);
  const std::int64_t pieces = std::clamp<std::int64_t>(usable_sms(launch) / call.runs(), 1, batches);
  launch_kernel<join_and_project>({dim3(call.runs(), pieces), dim3(kThreads)}, launch.stream, call, sums);
  const auto gating = static_cast<unsigned>(call.logits() == kLogits ? batches : 0);
  launch_kernel<read_streams>({dim3(gating + call.out.rows * ceil_div(call.runs(), kWarps)), dim3(kThreads)},
                              launch.stream, call, sums, gating);
}

std::size_t workspace_bytes(const ManifoldMix& op) {
  return op.out.shape[0] * Call(op).runs() * kSums * sizeof(float);
}

}  // namespace

std::span<const Variant<ManifoldMix>> kernels() {
  static constexpr Variant<ManifoldMix> kVariant{"runs", launch_mix, nullptr, workspace_bytes};
  return {&kVariant, 1};
}

}  // namespace samebits::manifold
