// The kernels of the n-gram hash and gate.
#include "core/launch.cuh"
#include "ops/ngram/op.hpp"
#include "ops/ngram/order.hpp"
#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace ngram {
namespace {

constexpr int kHashThreads = 256;

// threadIdx.x is the head.
__global__ void __launch_bounds__(kHashThreads)
    hash_contexts(const __grid_constant__ NgramHasher hasher, Matrix contexts, Matrix out) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= out.rows) return;
  out.row<std::int32_t>(row)[threadIdx.x] = hasher.row_of(contexts.row<std::int32_t>(row), threadIdx.x);
}

void launch_hash(const NgramHash& op, const Launch& launch) {
  const Matrix out = as_matrix(op.out);
  const dim3 threads(out.columns, kHashThreads / out.columns);
  launch_kernel<hash_contexts>({.blocks = dim3(ceil_div(out.rows, threads.y)), .threads = threads},
                               launch.stream, NgramHasher(op.scheme), as_matrix(op.contexts), out);
}

__device__ __forceinline__ GateSums sum_over_lanes(const GateSums& sums) {
  return {tree_over_lanes(sums.key_squares), tree_over_lanes(sums.stream_squares),
          tree_over_lanes(sums.value_squares), tree_over_lanes(sums.products)};
}

// Every thread gets the block's sums.
__device__ __forceinline__ GateSums sum_over_block(const GateSums& own) {
  __shared__ GateSums of_warp[kWarpLanes];
  const unsigned lane = threadIdx.x % kWarpLanes;
  const GateSums sums = sum_over_lanes(own);
  if (lane == 0) of_warp[threadIdx.x / kWarpLanes] = sums;
  __syncthreads();
  return sum_over_lanes(lane < blockDim.x / kWarpLanes ? of_warp[lane] : GateSums{});
}

// A block takes one stream of one token, eight values to a thread.
template <bool Vector>
__global__ void __launch_bounds__(kMaxGateWidth / kVecSize) gate_streams(GateOperands op) {
  ptx::allow_next_kernel();
  const int token = blockIdx.x / op.stream_count;
  const int stream = blockIdx.x % op.stream_count;
  const int column = threadIdx.x * kVecSize;
  const auto load = [&](const HeadRows& rows, DType dtype) {
    return load_raw<Vector>(rows.row(token, stream), dtype, column, op.width);
  };
  const DType input_type = op.key.dtype;
  const DType weight_type = op.key_norm.dtype;
  ptx::wait_for_prior_kernels();

  const RawVec8 raw_key = load(op.key, input_type);
  const RawVec8 raw_key_weight = load(op.key_norm, weight_type);
  const RawVec8 raw_query_weight = load(op.query_norm, weight_type);
  const RawVec8 raw_value = load(op.value, input_type);
  Vec8 x = widen(load(op.streams, DType::f32), DType::f32);
  const Vec8 key = widen(raw_key, input_type);
  const Vec8 key_weight = widen(raw_key_weight, weight_type);
  const Vec8 query_weight = widen(raw_query_weight, weight_type);
  float products = 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i)
    products = add_product(products, key[i], key_weight[i], x[i], query_weight[i]);
  const RawVec8 raw_conv_weight = load(op.conv_norm, weight_type);
  Vec8 value = widen(raw_value, input_type);
  const GateFactors factors = gate_factors(
      sum_over_block({chain_of_squares(key), chain_of_squares(x), chain_of_squares(value), products}),
      op.width, op.epsilon);

#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    value[i] *= factors.gate;
    x[i] += value[i];
  }
  store_vec<Vector>(op.streams.row(token, stream), DType::f32, column, op.width, x);
  store_vec<Vector>(op.out.row(token, stream), op.out.dtype, column, op.width,
                    normalized(value, factors.inverse_rms, widen(raw_conv_weight, weight_type)));
}

template <bool Vector>
void launch_gate(const NgramGate& op, const Launch& launch) {
  const GateOperands operands = operands_of(op);
  launch_kernel<gate_streams<Vector>>(
      {.blocks = dim3(op.key.shape[0] * operands.stream_count),
       .threads = dim3(round_up(ceil_div(operands.width, kVecSize), kWarpLanes))},
      launch.stream, operands);
}

bool allows_vectors(const NgramGate& op) {
  const GateOperands all = operands_of(op);
  return whole_aligned_vecs(all.width, all.key, all.value, all.streams, all.key_norm, all.query_norm,
                            all.conv_norm, all.out);
}

constexpr Variant<NgramHash> kHashVariants[] = {{"thread", launch_hash}};
constexpr Variant<NgramGate> kGateVariants[] = {
    {"vector", launch_gate<true>, allows_vectors},
    {"scalar", launch_gate<false>},
};

}  // namespace
}  // namespace ngram

std::span<const Variant<NgramHash>> ngram_hash_kernels() { return ngram::kHashVariants; }
std::span<const Variant<NgramGate>> ngram_gate_kernels() { return ngram::kGateVariants; }

}  // namespace samebits
