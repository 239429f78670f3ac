#include "core/pacer.cuh"
#include "ops/moe/stacked/kernels/operands.hpp"
#include "ops/rowwise/activation/order.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/quantize/kernels/quantize.cuh"
#include "ptx/bulk_prefetch.cuh"
#include "ptx/dependent_launch.cuh"
#include "samebits/fp8.hpp"

namespace samebits::moe {
namespace {

constexpr int kGroup = kFp8Block;
constexpr int kGroupLanes = kGroup / kVecSize;
static_assert(kMaxExpertsPerToken <= kWarpLanes, "a lane fetches the place of one slot");

// In whole warps, since lanes exchange values.
SAMEBITS_HD int vecs_of(const PackedOperand& operand) {
  return round_up(ceil_div(static_cast<int>(operand.values.columns), kVecSize), kWarpLanes);
}

// Eight values on their way to an operand. A whole warp makes these at once, with zeros past the row's end.
class OperandVec8 {
 public:
  __device__ __forceinline__ OperandVec8(const PackedOperand& target, int column, const Vec8& values)
      : target_(target), column_(column), values_(values) {
    if (target.values.dtype != DType::e4m3) return;
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) largest = max(largest, magnitude_bits(values[i]));
#pragma unroll
    for (int step = 1; step < kGroupLanes; step *= 2)
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
    scale_ = fp8_scale(largest, target.ue8m0);
    reciprocal_ = 1.0F / scale_;
  }

  __device__ __forceinline__ void store(int row) const {
    const Matrix& rows = target_.values;
    const int width = static_cast<int>(rows.columns);
    if (rows.dtype != DType::e4m3) return store_vec<true>(rows.row(row), rows.dtype, column_, width, values_);
    store_quantized<true>(rows.row<E4m3>(row), column_, width, values_, scale_, reciprocal_);
    if (column_ % kGroup == 0 && column_ < width) target_.scale.row<float>(row)[column_ / kGroup] = scale_;
  }

 private:
  const PackedOperand& target_;
  int column_;
  Vec8 values_;
  float scale_ = 1;
  float reciprocal_ = 1;
};

__device__ __forceinline__ void reset_claims(const PackedOperand& target) {
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) *target.claimed = 0;
}

// DRAM would idle until the packing has ended and FC1 has started, so further blocks of the gather fetch the
// first rows of the first token's experts. Its ids are complete once the packing lets this kernel start.
// Only Hopper's kernels start early.
struct Prefetch {
  static constexpr int kRowsAtOnce = 4;

  gemm::Stack weights;
  int rows = 0;
  int row_bytes = 0;
  int routes = 0;
  int blocks_per_route = 0;
  Pace pace;

  static Prefetch of(const Call& call, const gemm::Stack& weights) {
    constexpr int kMaxTokens = 256;
    constexpr int kBlocks = 128;
    constexpr int kBytes = 12 << 20;  // What DRAM delivers in that time.
    const int row_bytes = static_cast<int>(weights.first.columns * size_of(weights.first.dtype)) / 16 * 16;
    if (call.tokens() > kMaxTokens || row_bytes == 0 || is_portable(current_gpu())) return {};
    const int routes = std::min(call.routes(), 16);
    return {weights,          std::min(static_cast<int>(weights.first.rows), kBytes / routes / row_bytes),
            row_bytes,        routes,
            kBlocks / routes, Pace::of(std::size_t{kBlocks} * kRowsAtOnce * row_bytes)};
  }

  __device__ __forceinline__ void run(const Call& call, int block) const {
    const int expert = call.expert_of(block / blocks_per_route);
    if (expert < 0 || threadIdx.x >= kRowsAtOnce) return;
    Pacer pacer(pace, block);
    for (int row = block % blocks_per_route * kRowsAtOnce + static_cast<int>(threadIdx.x); row < rows;
         row += blocks_per_route * kRowsAtOnce) {
      pacer.await_step();
      ptx::prefetch_bytes(weights[expert].row(row), row_bytes);
    }
  }
};

__global__ void __launch_bounds__(kRowGridThreads)
    gather_routes(const __grid_constant__ Call call, const RoutePlace* places,
                  const __grid_constant__ PackedOperand target, bool vector,
                  const __grid_constant__ Prefetch prefetch) {
  const int token = static_cast<int>(blockIdx.x);
  if (token >= call.tokens()) {
    ptx::allow_next_kernel();  // The tokens' blocks still hold it back.
    if (SAMEBITS_HOPPER_CODE && blockIdx.y == 0) prefetch.run(call, token - call.tokens());
    return;
  }
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const int slots = call.slots.value;
  const int width = static_cast<int>(call.x.columns);
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
  reset_claims(target);
  const RoutePlace place = places[token * slots + min(lane, slots - 1)];
  for_each_item(vecs_of(target), [&](int vec) {
    const int column = vec * kVecSize;
    const RawVec8 raw = vector ? load_raw<true>(call.x.row(token), call.x.dtype, column, width)
                               : load_raw<false>(call.x.row(token), call.x.dtype, column, width);
    const OperandVec8 values(target, column, widen(raw, call.x.dtype));
    for (int slot = 0; slot < slots; ++slot) {
      const int row = __shfl_sync(kAllLanes, place.expert < 0 ? -1 : place.row, slot);
      if (row >= 0) values.store(row);
    }
  });
}

// The tokens' blocks run beside the packing, which started this kernel only once x was complete. Further
// blocks wait for it, and list the sources.
__global__ void __launch_bounds__(kRowGridThreads)
    copy_tokens(const __grid_constant__ Call call, const RoutePlace* places,
                const __grid_constant__ PackedOperand target, int* sources, bool vector) {
  const int token = static_cast<int>(blockIdx.x);
  if (token >= call.tokens()) {
    const auto route = static_cast<int>((token - call.tokens()) * blockDim.x + threadIdx.x);
    ptx::wait_for_prior_kernels();
    ptx::allow_next_kernel();
    if (route == 0) *target.claimed = 0;
    if (route >= call.routes() || blockIdx.y > 0) return;
    if (const RoutePlace place = places[route]; place.expert >= 0)
      sources[place.row] = call.slots.divide(route);
    return;
  }
  ptx::allow_next_kernel();
  // Without a wait L1 may be stale, which only whole vectors avoid.
  if (!vector) ptx::wait_for_prior_kernels();
  const int width = static_cast<int>(call.x.columns);
  for_each_item(vecs_of(target), [&](int vec) {
    const int column = vec * kVecSize;
    RawVec8 raw{};
    if (!vector) {
      raw = load_raw<false>(call.x.row(token), call.x.dtype, column, width);
    } else if (column < width) {
      const auto* halves =
          reinterpret_cast<const uint4*>(address_of(call.x.row(token), call.x.dtype, column));
      const uint4 low = __ldcg(halves);
      const uint4 high = call.x.dtype == DType::f32 ? __ldcg(halves + 1) : uint4{};
      raw = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    OperandVec8(target, column, widen(raw, call.x.dtype)).store(token);
  });
}

__global__ void __launch_bounds__(kRowGridThreads)
    activate_routes(const __grid_constant__ Call call, const RoutePlace* places, Matrix gates, Matrix ups,
                    const __grid_constant__ PackedOperand target) {
  const int route = static_cast<int>(blockIdx.x);
  const int width = static_cast<int>(target.values.columns);
  // At once, so that FC2 loads its weights beside FC1. The packing ended before that started.
  ptx::allow_next_kernel();
  const bool skipped = __ldcg(&places[route].expert) < 0;
  const int row = skipped ? 0 : __ldcg(&places[route].row);
  const int live_width = skipped ? 0 : width;
  ptx::wait_for_prior_kernels();
  reset_claims(target);
  for_each_item(vecs_of(target), [&](int vec) {
    const int column = vec * kVecSize;
    const Vec8 gate = widen(load_raw<true>(gates.row(row), DType::f32, column, live_width), DType::f32);
    const Vec8 up = widen(load_raw<true>(ups.row(row), DType::f32, column, live_width), DType::f32);
    Vec8 activated;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const float value = activate(call.activation, gate[i], up[i]);
      activated[i] = column + i < live_width ? value : 0.0F;
    }
    if (!skipped) OperandVec8(target, column, activated).store(row);
    if (call.fc1.data != nullptr) {
      store_vec<false>(call.fc1.row(route), DType::f32, column, width, gate);
      store_vec<false>(call.fc1.row<float>(route) + width, DType::f32, column, width, up);
    }
    if (call.activated.data != nullptr)
      store_vec<false>(call.activated.row(route), DType::f32, column, width, activated);
  });
}

}  // namespace

void launch_gather(const Call& call, const Packing& packing, const PackedOperand& target,
                   const gemm::Stack& weights, Stream stream) {
  const Prefetch prefetch = Prefetch::of(call, weights);
  const int blocks = call.tokens() + prefetch.blocks_per_route * prefetch.routes;
  launch_kernel<gather_routes>(row_grid(blocks, vecs_of(target)), stream, call, packing.places, target,
                               whole_aligned_vecs(call.x.columns, call.x), prefetch);
}

void launch_token_rows(const Call& call, const Packing& packing, const PackedOperand& target, int* sources,
                       Stream stream) {
  PackedOperand padded = target;
  padded.values.columns = round_up(target.values.columns, kGroup);
  Grid grid = row_grid(call.tokens(), vecs_of(padded));
  grid.blocks.x += ceil_div(static_cast<unsigned>(call.routes()), grid.threads.x);
  launch_kernel<copy_tokens>(grid, stream, call, packing.places, padded, sources,
                             whole_aligned_vecs(call.x.columns, call.x));
}

void launch_activation(const Call& call, const Packing& packing, const Matrix& gate, const Matrix& up,
                       const PackedOperand& target, Stream stream) {
  launch_kernel<activate_routes>(row_grid(call.routes(), vecs_of(target)), stream, call, packing.places, gate,
                                 up, target);
}

}  // namespace samebits::moe
