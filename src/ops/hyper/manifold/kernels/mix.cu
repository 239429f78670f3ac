// ManifoldMix in two launches.
//
//   join_and_project  A block takes one run of one row. Each warp works out its new streams, a vector to a
//                     lane, and sums them with three rows of the projection. The first warp stores them.
//   read_streams      A block takes one row. Its first warp adds the runs and makes the gates, with the
//   matrix
//                     in 16 lanes.
#include "core/launch.cuh"
#include "ops/hyper/manifold/op.hpp"
#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::manifold {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kSums = kLogits + 1;  // Of a run. The last is that of its squares.
static_assert(kRun == kWarpLanes * kVecSize && kLogits % kWarps == 0);

__device__ __forceinline__ Vec8 load_f32(const float* row, int column, int width) {
  return widen(load_raw<true>(row, DType::f32, column, width), DType::f32);
}

// The grid is [rows, runs], so the blocks of an SM mostly share their weights.
__global__ void __launch_bounds__(kThreads) join_and_project(const __grid_constant__ Call call, float* sums) {
  ptx::allow_next_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const int lane = static_cast<int>(threadIdx.x) % kWarpLanes;
  const int warp = static_cast<int>(threadIdx.x) / kWarpLanes;
  const int column = static_cast<int>(blockIdx.y) * kRun + lane * kVecSize;
  ptx::wait_for_prior_kernels();

  Vec8 x[kStreams];
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream)
    x[stream] = load_f32(call.stream(row, stream), column, call.width);
  if (call.y.data != nullptr) {
    const Vec8 y = widen(load_raw<true>(call.y.row(row), call.y.dtype, column, call.width), call.y.dtype);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const float old[kStreams] = {x[0][i], x[1][i], x[2][i], x[3][i]};
#pragma unroll
      for (int to = 0; to < kStreams; ++to)
        x[to][i] = column < call.width ? joined(call.gates.row<const float>(row), to, y[i],
                                                [&](int from) { return old[from]; })
                                       : 0.0F;
    }
    __syncthreads();  // Every warp has read the old streams.
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      if (warp == 0) store_vec<true>(call.stream(row, stream), DType::f32, column, call.width, x[stream]);
    }
  }

  const auto store_sum = [&](int index, const auto& other) {
    float chain = 0;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const Vec8 factors = other(stream);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) chain = fmaf(x[stream][i], factors[i], chain);
    }
    const float sum = tree_over_lanes(chain);
    if (lane == 0) sums[(std::int64_t{row} * gridDim.y + blockIdx.y) * kSums + index] = sum;
  };
#pragma unroll
  for (int first = 0; first < kLogits; first += kWarps) {
    if (first + warp >= call.logits()) break;
    const float* weights = call.projection.row<const float>(first + warp);
    store_sum(first + warp,
              [&](int stream) { return load_f32(weights + stream * call.width, column, call.width); });
  }
  if (warp == kWarps - 1) store_sum(kLogits, [&](int stream) { return x[stream]; });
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

__global__ void __launch_bounds__(kThreads)
    read_streams(const __grid_constant__ Call call, const float* sums) {
  __shared__ float read[kStreams];
  ptx::allow_next_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  ptx::wait_for_prior_kernels();

  if (thread < kWarpLanes) {
    float sum = 0;
    for (int run = 0; run < call.runs() && (thread < call.logits() || thread == kLogits); ++run)
      sum += sums[(std::int64_t{row} * call.runs() + run) * kSums + thread];
    const float squares = __shfl_sync(kAllLanes, sum, kLogits);
    const float logit = thread < call.logits() ? call.logit(thread, sum, squares) : 0.0F;
    if (thread < kStreams) read[thread] = call.logits() > 0 ? call.read_gate(logit) : 0.25F;
    if (call.logits() == kLogits) {
      constexpr int kSquare = kStreams * kStreams;
      auto* gates = call.gates.row<float>(row);
      if (thread / kStreams == 1) gates[thread - kStreams] = write_gate(logit);
      const float value = mixing_matrix(call, __shfl_sync(kAllLanes, logit, 2 * kStreams + thread % kSquare));
      if (thread < kSquare) gates[kStreams + thread] = narrow<float>(value);
    }
  }
  __syncthreads();

  for (int column = thread * kVecSize; column < call.width; column += kThreads * kVecSize) {
    Vec8 sum = filled_vec(0);
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const Vec8 x = load_f32(call.stream(row, stream), column, call.width);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) sum[i] = fmaf(read[stream], x[i], sum[i]);
    }
    store_vec<true>(call.out.row(row), DType::f32, column, call.width, sum);
  }
}

void launch_mix(const ManifoldMix& op, const Launch& launch) {
  const Call call(op);
  auto* sums = reinterpret_cast<float*>(launch.workspace.data());
  launch_kernel<join_and_project>({dim3(call.out.rows, call.runs()), dim3(kThreads)}, launch.stream, call,
                                  sums);
  launch_kernel<read_streams>({dim3(call.out.rows), dim3(kThreads)}, launch.stream, call, sums);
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
