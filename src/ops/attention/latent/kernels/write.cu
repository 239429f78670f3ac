// The kernel of LatentCacheWrite. A row's first warp takes its latent, 16 values to a lane, which is one
// group of NVFP4. Each other warp rotates one query head, a pair to a lane.
#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/latent/op.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::latent {
namespace {

constexpr int kLaneValues = kLatentSize / kWarpLanes;
static_assert(kLaneValues == attention::kNvfp4Group && kLaneValues == 2 * kVecSize);

__device__ __forceinline__ void store_nvfp4(Nvfp4Row& row, int lane, const Vec8 (&values)[2],
                                            std::uint32_t largest) {
  const float token_scale = attention::nvfp4_token_scale(attention::largest_over_lanes(largest, kWarpLanes));
  const E4m3 scale = attention::nvfp4_group_scale(largest, token_scale);
  const float step = widen(scale) * token_scale;
  std::uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i)
    words[i / kVecSize] |= attention::nvfp4_code(values[i / kVecSize][i % kVecSize], step)
                           << i % kVecSize * 4;
  reinterpret_cast<uint2*>(row.codes)[lane] = {words[0], words[1]};
  row.scales[lane] = scale;
  if (lane == 0) *reinterpret_cast<uint4*>(&row.zero) = {0, bits_of(token_scale), 0, 0};
}

__device__ __forceinline__ void store_fp8(Fp8Row& row, int lane, const Vec8 (&values)[2],
                                          std::uint32_t largest) {
  constexpr int kGroupLanes = Fp8Row::kGroup / kLaneValues;
  const float scale = attention::fp8_cache_scale(attention::largest_over_lanes(largest, kGroupLanes));
  const uint2 low = attention::fp8_cache_codes(values[0], scale);
  const uint2 high = attention::fp8_cache_codes(values[1], scale);
  reinterpret_cast<uint4*>(row.codes)[lane] = {low.x, low.y, high.x, high.y};
  if (lane % kGroupLanes == 0) row.scales[lane / kGroupLanes] = scale;
}

__device__ __forceinline__ void write_latent(const WriteCall& call, int row, int lane) {
  const int slot = call.slots[row];
  if (!call.cache.has_slot(slot)) return;
  const DType dtype = call.latent.dtype;
  const std::byte* source = call.latent.row(row);
  std::byte* stored = call.cache.at(slot);

  Vec8 values[2];
  Vec8 weights[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = lane * kLaneValues + half * kVecSize;
    values[half] = widen(load_raw<true>(source, dtype, column, kLatentSize), dtype);
    weights[half] =
        widen(load_raw<false>(call.weight.data, call.weight.dtype, column, kLatentSize), call.weight.dtype);
  }
  if (call.has_rotary())
    call.rotation.turn_pair(row, lane, address_of(source, dtype, kLatentSize),
                            stored + rotary_offset(call.format));

  const float sum = tree_over_lanes(chain_of_squares(values[0]) + chain_of_squares(values[1]));
  const float inverse = inverse_rms(sum, kLatentSize, call.epsilon);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    values[half] = widen(narrowed(normalized(values[half], inverse, weights[half]), dtype), dtype);
    if (call.format == RowFormat::plain)
      store_vec<true>(stored, dtype, lane * kLaneValues + half * kVecSize, kLatentSize, values[half]);
  }

  const std::uint32_t largest =
      max(attention::largest_magnitude(values[0]), attention::largest_magnitude(values[1]));
  if (call.format == RowFormat::fp8) store_fp8(*reinterpret_cast<Fp8Row*>(stored), lane, values, largest);
  if (call.format == RowFormat::nvfp4)
    store_nvfp4(*reinterpret_cast<Nvfp4Row*>(stored), lane, values, largest);
}

__global__ void __launch_bounds__(kRowGridThreads) write_latents(const __grid_constant__ WriteCall call) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const auto row = static_cast<int>(blockIdx.x);
  for_each_item((1 + call.heads) * kWarpLanes, [&](int item) {
    const int head = item / kWarpLanes - 1;
    if (head < 0) return write_latent(call, row, item);
    call.rotation.turn_pair(row, item % kWarpLanes, call.q.row(row, head), call.q_out.row(row, head));
  });
}

template <class Op>
constexpr Variant<Op> kVariant{"warps", [](const Op& op, const Launch& launch) {
                                 const WriteCall call(op);
                                 launch_kernel<write_latents>(
                                     row_grid(call.latent.rows, (1 + call.heads) * kWarpLanes), launch.stream,
                                     call);
                               }};

}  // namespace

std::span<const Variant<LatentCacheWrite>> write_variants() { return {&kVariant<LatentCacheWrite>, 1}; }
std::span<const Variant<BareLatentWrite>> bare_write_variants() { return {&kVariant<BareLatentWrite>, 1}; }

}  // namespace samebits::latent
