// The kernel of TokenKeyWrite. A row's first warp takes its key, a vector to a lane. Each other warp rotates
// one query head, a pair to a lane.
#include "ops/attention/token_indexer/op.hpp"
#include "ops/rowwise/kernels/by_item.cuh"
#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::token_indexer {
namespace {

// For a whole warp.
__device__ __forceinline__ void norm_key(const NormCall& call, int row, int lane, std::byte* key) {
  constexpr int kKeyLanes = kTokenKeySize / kVecSize;
  const int column = lane * kVecSize;
  const auto load = [&](const std::byte* source, DType dtype) {
    return widen(load_raw<false>(source, dtype, column, kTokenKeySize), dtype);
  };
  Vec8 values = load(call.k.row(row), call.k.dtype);
  const Vec8 weights = load(call.weight.data, call.weight.dtype);
  const Vec8 biases = load(call.bias.data, call.bias.dtype);

  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) sum += values[i];
  const float mean = tree_over_lanes(sum, kKeyLanes) / kTokenKeySize;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] -= mean;
  const float inverse =
      inverse_rms(tree_over_lanes(chain_of_squares(values), kKeyLanes), kTokenKeySize, call.epsilon);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] = layer_normed(values[i], inverse, weights[i], biases[i]);

  store_vec<true>(key, call.k.dtype, column, kTokenKeySize, values);
}

struct NormRule {
  explicit NormRule(const KeyNorm& op) : call(op), rows(call.k.rows) {}

  __device__ void operator()(int row, int lane) const { norm_key(call, row, lane, call.k.row(row)); }

  NormCall call;
  std::int64_t rows;
  int items = kWarpLanes;
};

__device__ __forceinline__ void write_key(const WriteCall& call, int row, int lane) {
  const int slot = call.slots[row];
  if (!call.cache.has_slot(slot)) return;
  // The values change lanes through the cache.
  std::byte* key = call.cache.at(slot);
  norm_key(call.norm, row, lane, key);
  __syncwarp();
  call.rotation.turn_pair(row, lane, key, key);
}

__global__ void __launch_bounds__(kRowGridThreads) write_token_keys(const __grid_constant__ WriteCall call) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const auto row = static_cast<int>(blockIdx.x);
  for_each_item((1 + call.heads) * kWarpLanes, [&](int item) {
    if (item < kWarpLanes) return write_key(call, row, item);
    std::byte* head = call.q.at(row, item / kWarpLanes - 1);
    call.rotation.turn_pair(row, item % kWarpLanes, head, head);
  });
}

void launch_write(const TokenKeyWrite& op, const Launch& launch) {
  launch_kernel<write_token_keys>(row_grid(op.q.shape[0], (1 + op.q.shape[1]) * kWarpLanes), launch.stream,
                                  WriteCall(op));
}

}  // namespace

std::span<const Variant<KeyNorm>> norm_variants() { return variant_by_item<KeyNorm, NormRule>(); }

std::span<const Variant<TokenKeyWrite>> write_variants() {
  static constexpr Variant<TokenKeyWrite> kVariant{"warps", launch_write};
  return {&kVariant, 1};
}

}  // namespace samebits::token_indexer
