// Exl3Moe's two products for a few tokens. Nothing is packed: each block finds its own route, and transforms
// its own row. As in the linear layer's product for few rows, a warp decodes one segment of one tile column.
//
//   FC1: a route, gate or up, a segment, some columns   --> that segment's sums
//   FC2: a route, some columns; it activates all of I   --> totals, for the usual last phase
//
// Shared memory: [the row, as that product stages it]; and statically, FC1's copy of the table or FC2's sums.
// Barriers: numbered barrier 1 publishes the row. A __syncthreads() publishes FC1's expert, or FC2's sums.
#include <algorithm>

#include "ops/gemm/exl3/kernels/warp_product.cuh"
#include "ops/moe/exl3/kernels/by_route.hpp"
#include "ops/moe/exl3/kernels/row_phases.cuh"
#include "ops/moe/kernels/own_routes.cuh"
#include "ptx/bulk_prefetch.cuh"

namespace samebits::exl3_moe {
namespace {

using exl3::kHadamardSize;
using exl3::kKBlockSize;
using exl3::kMaxSegments;
using exl3::kTileSize;
constexpr auto kLayout = exl3::InputLayout::fragments;

constexpr int kMaxWarps = 32;
constexpr int kStagingWarps = 2;  // Of FC1.
constexpr int kMaxTiles = 64;
constexpr int kMaxTableRows = 1024;
constexpr std::size_t kStaticBytes = kMaxTableRows * sizeof(TableEntry) + 1024;

struct Params {
  Layer layer;
  router::Call routing;
  Divisor tiles_in_block;
};

struct Segment {
  int first_k_block;
  int k_blocks;  // None, if K has too few for it.

  __device__ __forceinline__ Segment(int depth, int index) {
    const int each = exl3::segment_k_blocks(depth / kKBlockSize);
    first_k_block = index * each;
    k_blocks = min(each, depth / kKBlockSize - first_k_block);
  }
};

__device__ __forceinline__ exl3::Weights weights_of(const Experts& experts, const TableEntry& entry,
                                                    int outputs) {
  return {.data = experts.trellises + entry.start * kTrellisUnitBytes,
          .k_block_bytes = static_cast<std::uint32_t>(4 * outputs * entry.half_bits),
          .half_bits = entry.half_bits,
          .codebook = experts.codebook};
}

// For the lane that loaded `column`, which counts from the first staged one.
__device__ __forceinline__ uint4& staged_vec(uint4* staged, int column) {
  return staged[column / kKBlockSize * exl3::kVecsInPiece +
                exl3::input_place<kLayout>(0, column % kKBlockSize, kKBlockSize) / kVecSize];
}

// Writes the 16 sums of a tile column. Every lane reads the one row.
__device__ __forceinline__ void sum_tile(const exl3::Weights& weights, const exl3::ColumnSegment& task,
                                         const uint4* staged, bool is_first, float* target) {
  const uint4* inputs[] = {staged + threadIdx.x % 4};
  float sums[1][4] = {};
  const exl3::RegisterColumn<false> column(weights, task, nullptr);
  exl3::AllWidths::with_trellis<true>(weights, [&]<class Format>(Format) {
    exl3::sum_column<Format>(column, weights.codebook, inputs, is_first, sums);
  });
  const unsigned lane = ptx::computed_once(threadIdx.x) % kWarpLanes;
  if (lane % 4 < 2) target[lane / 4 + lane % 4 * 8] = lane % 4 == 0 ? sums[0][0] : sums[0][2];
}

// For a whole warp: tells the later kernels of a route, and starts their scales on their way to L2.
__device__ __forceinline__ void publish_route(const Params& p, int route, int expert) {
  const moe::Call& call = p.layer.call;
  const Experts& experts = p.layer.experts;
  if (call.slots.remainder(route) == 0) moe::own_route(call, p.routing, call.slots.divide(route), true);
  if (threadIdx.x % kWarpLanes != 0) return;
  p.layer.packing.places[route] = {expert, route, 0};
  const std::int64_t index = std::int64_t{max(expert, 0)} * kProjections;
  ptx::prefetch_to_l2(experts.table + index + kDown);
  ptx::prefetch_bytes(experts.intermediate_scales + index * experts.intermediate,
                      kProjections * experts.intermediate * 2);
  ptx::prefetch_bytes(experts.hidden_scales + (index + kDown) * experts.hidden, experts.hidden * 2);
}

// The grid is [groups of tiles, gate and up x segments, routes].
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes) fc1_by_route(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  __shared__ TableEntry table[kMaxTableRows];
  __shared__ int own_expert;
  auto* staged = reinterpret_cast<uint4*>(ptx::computed_once(shared_memory));
  const Layer& layer = p.layer;
  const Experts& experts = layer.experts;
  const moe::Call& call = layer.call;
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpLanes), 0);
  const int busy_warps = static_cast<int>(blockDim.x / kWarpLanes) - kStagingWarps;
  const auto route = static_cast<int>(blockIdx.z);
  const int token = call.slots.divide(route);
  const int slot = call.slots.remainder(route);
  const auto projection = static_cast<int>(blockIdx.y / kMaxSegments);
  const Segment segment(experts.hidden, static_cast<int>(blockIdx.y % kMaxSegments));
  const bool leads_route = blockIdx.x == 0 && blockIdx.y == 0;
  ptx::allow_next_kernel();
  // The whole table, so that no trip to memory lies between the choice and the weights.
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < call.experts(); i += static_cast<int>(blockDim.x))
    table[i] = experts.table[i * kProjections + projection];

  if (warp == 0) {
    const int expert = moe::expert_after_wait(call, p.routing, token);
    if (static_cast<int>(threadIdx.x) == slot) own_expert = expert;
  } else {
    ptx::wait_for_prior_kernels();
  }
  __syncthreads();
  const int expert = __shfl_sync(kAllLanes, own_expert, 0);
  const bool publishes = leads_route && warp == busy_warps;
  if (expert < 0 || segment.k_blocks <= 0) {
    if (publishes) publish_route(p, route, expert);
    return;
  }
  const TableEntry entry = table[expert];

  if (warp >= busy_warps) {
    // A segment may start or end in the middle of a transform's block. A warp takes two blocks at a time.
    const int first_column = segment.first_k_block * kKBlockSize;
    const int end_column = first_column + segment.k_blocks * kKBlockSize;
    const F16* scales =
        experts.hidden_scales + std::int64_t{expert * kProjections + projection} * experts.hidden;
#pragma unroll 1
    for (int first = first_column / kHadamardSize * kHadamardSize + (warp - busy_warps) * 2 * kHadamardSize;
         first < end_column; first += kStagingWarps * 2 * kHadamardSize) {
      const int column = first + static_cast<int>(threadIdx.x % kWarpLanes) * kVecSize;
      const RawVec8 suh = load_raw<true>(scales, DType::f16, column, experts.hidden);
      const RawVec8 x = exl3::load_input({.rows = call.x, .in_vecs = layer.x_in_vecs}, token, column);
      const uint4 vec = exl3::transform_input<kLayout>(widen(x, call.x.dtype), widen(suh, DType::f16),
                                                       exl3::hadamard_scale(entry.input_exponent));
      if (column >= first_column && column < end_column) staged_vec(staged, column - first_column) = vec;
    }
    exl3::wait_for_inputs();
    if (publishes) publish_route(p, route, expert);
    return;
  }

  const exl3::Weights weights = weights_of(experts, entry, entry.intermediate);
  const int first_tile = static_cast<int>(blockIdx.x) * p.tiles_in_block.value + warp;
  const int end_tile = min(entry.intermediate / kTileSize, first_tile - warp + p.tiles_in_block.value);
  if (first_tile >= end_tile) exl3::wait_for_inputs();
  float* sums = layer.fc1.sums + blockIdx.y % kMaxSegments * layer.fc1.segment_size +
                std::int64_t{route} * layer.fc1.columns + projection * experts.intermediate;
#pragma unroll 1
  for (int tile = first_tile; tile < end_tile; tile += busy_warps)
    sum_tile(weights, {tile, segment.first_k_block, segment.k_blocks}, staged, tile == first_tile,
             sums + tile * kTileSize);
}

// From FC1's sums to a block of 128 columns of the staged row. Half of the warp takes gate, and half up.
__device__ __forceinline__ void activate_block(const Layer& layer, int route, int block, uint4* staged) {
  const Experts& experts = layer.experts;
  const auto half = static_cast<int>(threadIdx.x / exl3::kBlockLanes % 2);
  const unsigned column = block * kHadamardSize + threadIdx.x % exl3::kBlockLanes * kVecSize;
  const int expert = layer.packing.places[route].expert;
  const Vec8 totals =
      load_totals<true>(layer.fc1, route, half * experts.intermediate + column, experts.hidden);
  const Transform<kGate, false> after(experts, {expert}, half);
  const Transform<kDown, true> before_down(experts, {expert});
  const RawVec8 svh = after.load_scales(column);
  const RawVec8 suh = before_down.load_scales(column);
  const Vec8 own = after.of_output(totals, svh, column);
  Vec8 up;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) up[i] = __shfl_xor_sync(kAllLanes, own[i], exl3::kBlockLanes);
  const Vec8 activated = activate_together(layer.call.activation, own, up);
  const uint4 vec = before_down.template of_input<kLayout>(activated, suh);
  if (half == 0) staged_vec(staged, static_cast<int>(column)) = vec;
  if (blockIdx.x > 0 || layer.call.fc1.data == nullptr && layer.call.activated.data == nullptr) return;

  const bool live = expert >= 0 && column < before_down.intermediate();
  const auto capture = [&](const Matrix& rows, unsigned at, const Vec8& values) {
    if (rows.data != nullptr)
      store_vec<false>(rows.row<float>(route) + at, DType::f32, 0, kVecSize, live ? values : filled_vec(0));
  };
  capture(layer.call.fc1, half * experts.intermediate + column, own);
  if (half == 0) capture(layer.call.activated, column, activated);
}

// The grid is [groups of tiles, routes].
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes) fc2_by_route(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  __shared__ float sums[kMaxSegments][kMaxTiles * kTileSize];
  auto* staged = reinterpret_cast<uint4*>(ptx::computed_once(shared_memory));
  const Layer& layer = p.layer;
  const Experts& experts = layer.experts;
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpLanes), 0);
  const auto warps = static_cast<int>(blockDim.x / kWarpLanes);
  const auto route = static_cast<int>(blockIdx.y);
  const int first_tile = static_cast<int>(blockIdx.x) * p.tiles_in_block.value;
  const int tiles = min(p.tiles_in_block.value, experts.hidden / kTileSize - first_tile);
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();

#pragma unroll 1
  for (int block = warp; block < experts.intermediate / kHadamardSize; block += warps)
    activate_block(layer, route, block, staged);
  const int expert = __shfl_sync(kAllLanes, layer.packing.places[route].expert, 0);
  if (expert < 0) return;
  const TableEntry entry = experts.table[expert * kProjections + kDown];
  const exl3::Weights weights = weights_of(experts, entry, experts.hidden);
  bool is_first = true;
#pragma unroll 1
  for (int task = warp; task < kMaxSegments * p.tiles_in_block.value; task += warps) {
    const int index = p.tiles_in_block.divide(task);
    const int tile = p.tiles_in_block.remainder(task);
    const Segment segment(entry.intermediate, index);
    if (segment.k_blocks <= 0 || tile >= tiles) continue;
    sum_tile(weights, {first_tile + tile, segment.first_k_block, segment.k_blocks},
             staged + segment.first_k_block * exl3::kVecsInPiece, is_first, &sums[index][tile * kTileSize]);
    is_first = false;
  }
  if (is_first) exl3::wait_for_inputs();
  __syncthreads();

#pragma unroll 1
  for (auto column = static_cast<int>(threadIdx.x); column < tiles * kTileSize;
       column += static_cast<int>(blockDim.x)) {
    float total = sums[0][column];
#pragma unroll
    for (int index = 1; index < kMaxSegments; ++index) {
      if (Segment(entry.intermediate, index).k_blocks > 0) total += sums[index][column];
    }
    layer.fc2.sums[std::int64_t{route} * layer.fc2.columns + first_tile * kTileSize + column] = total;
  }
}

// How rows of tiles are cut into blocks.
struct Share {
  int groups;  // Of a row.
  int tiles;   // Of a group.
  int warps;
  bool alone;  // On its SM.

  // Asking for over half of the shared memory spreads the blocks one to an SM.
  [[nodiscard]] Grid grid(dim3 blocks, std::size_t bytes) const {
    return {blocks, static_cast<unsigned>(warps * kWarpLanes),
            std::max(bytes, alone ? kMaxSharedBytes / 2 + 1024 : 0)};
  }
};

// Each tile is `tasks` tasks. An SM takes one block if that has a warp for each of its tasks, or else two.
Share share_out(int tiles, int rows, int tasks, int other_warps, int sms) {
  const auto tiles_with = [&](int blocks) {
    return std::min(ceil_div(tiles, std::max(blocks / rows, 1)), kMaxTiles);
  };
  const bool alone =
      rows * ceil_div(tiles, tiles_with(sms)) <= sms && tiles_with(sms) * tasks + other_warps <= kMaxWarps;
  const int each = tiles_with(alone ? sms : 2 * sms);
  const int rounds = ceil_div(each * tasks, (alone ? kMaxWarps : kMaxWarps / 2) - other_warps);
  return {ceil_div(tiles, each), each, ceil_div(each * tasks, rounds) + other_warps, alone};
}

std::size_t staged_bytes(std::int64_t depth) {
  return depth / kKBlockSize * exl3::kVecsInPiece * sizeof(uint4);
}

std::size_t fc1_bytes(const Exl3ExpertViews& experts) {
  return staged_bytes(exl3::segment_k_blocks(static_cast<int>(experts.hidden_scales.shape[2] / kKBlockSize)) *
                      kKBlockSize);
}

std::size_t fc2_bytes(const Exl3ExpertViews& experts) {
  return staged_bytes(experts.intermediate_scales.shape[2]);
}

}  // namespace

bool fits_by_route(const Exl3Moe& op) {
  const moe::Call call = moe::call_of(op.tokens, sizes_of(op));
  return call.is_few_tokens() && call.slots.value <= kWarpLanes && call.experts() <= kMaxTableRows &&
         std::max(fc1_bytes(op.experts), fc2_bytes(op.experts)) + kStaticBytes <= kMaxSharedBytes;
}

void launch_by_route(const Exl3Moe& op, const router::Call& routing, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace.data());
  Params p{layer_of(op.experts, moe::call_of(op.tokens, sizes_of(op)), {kShortRows, Split::fc1}, workspace),
           routing};
  // The transformed rows never leave the SMs, so their room is free.
  p.layer.fc2.sums = reinterpret_cast<float*>(p.layer.fc2.input);
  const int routes = p.layer.call.routes();
  const int sms = usable_sms(launch);

  const Share fc1 =
      share_out(p.layer.experts.intermediate / kTileSize, 2 * kMaxSegments * routes, 1, kStagingWarps, sms);
  p.tiles_in_block = Divisor::of(fc1.tiles);
  launch_kernel<fc1_by_route>(fc1.grid(dim3(fc1.groups, 2 * kMaxSegments, routes), fc1_bytes(op.experts)),
                              launch.stream, p);

  const Share fc2 = share_out(p.layer.experts.hidden / kTileSize, routes, kMaxSegments, 0, sms);
  p.tiles_in_block = Divisor::of(fc2.tiles);
  launch_kernel<fc2_by_route>(fc2.grid(dim3(fc2.groups, routes), fc2_bytes(op.experts)), launch.stream, p);
  launch_combine(p.layer, launch.stream);
}

}  // namespace samebits::exl3_moe
