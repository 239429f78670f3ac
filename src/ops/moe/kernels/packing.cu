#include <cub/block/block_scan.cuh>

#include <algorithm>

#include "core/launch.cuh"
#include "ops/moe/kernels/few_routes.cuh"
#include "ops/moe/kernels/packing.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::moe {
namespace {

constexpr int kThreads = kMaxExperts;
constexpr int kHeightClasses = 8;

__global__ void __launch_bounds__(Warpgroup::kThreads)
    pack_few_routes(const __grid_constant__ Call call, const __grid_constant__ Packing packing) {
  __shared__ FewRoutes few;
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
  few.pack(call, packing, Warpgroup{}, true);
}

// Calls use(route, load(route)) for this thread's routes from `begin` on, with several loads in flight.
template <class Load, class Use>
__device__ __forceinline__ void for_own_routes(int begin, int routes, const Load& load, const Use& use) {
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = begin + static_cast<int>(threadIdx.x); first < routes; first += kAtOnce * kThreads) {
    decltype(load(0)) loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) loaded[i] = load(min(first + i * kThreads, routes - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < routes) use(first + i * kThreads, loaded[i]);
    }
  }
}

// A counting sort, with a thread for each whole expert. Every block counts all routes, and places those of
// its own `share`, which is whole tokens.
__global__ void __launch_bounds__(kThreads)
    pack_routes(const __grid_constant__ Call call, const __grid_constant__ Packing packing, int share) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scans[2];
  __shared__ int counts[kMaxExperts];
  __shared__ int first_rows[kMaxExperts];
  __shared__ int height_counts[kHeightClasses];
  __shared__ int next_ranks[kMaxExperts * kMaxPieces];

  const int own = static_cast<int>(threadIdx.x);
  const int pieces = call.pieces.value;
  const int height = packing.block_rows.value;

  const auto expert_of = [&](int route) { return call.expert_of(route); };
  const int begin = static_cast<int>(blockIdx.x) * share;
  counts[own] = 0;
  first_rows[own] = 0;  // For now it counts the routes before the share.
  if (own < kHeightClasses) height_counts[own] = 0;
  __syncthreads();
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();

  // Tokens without gaps between them are counted four ids at a time.
  const bool in_fours = call.ids.row_bytes == call.ids.columns * std::int64_t{sizeof(int)} &&
                        reinterpret_cast<std::uintptr_t>(call.ids.data) % sizeof(int4) == 0 && pieces == 1;
  const int fours = in_fours ? call.routes() / 4 : 0;
  const auto count_route = [&](int route, int whole) {
    atomicAdd(&(route < begin ? first_rows : counts)[whole], 1);
  };
  for_own_routes(
      0, fours, [&](int four) { return call.ids.row<const int4>(0)[four]; },
      [&](int four, const int4& loaded) {
        int route = 4 * four;
        for (const int id : {loaded.x, loaded.y, loaded.z, loaded.w}) {
          if (id >= 0 && id < call.whole_experts) count_route(route, id);
          ++route;
        }
      });
  for_own_routes(4 * fours, call.routes(), expert_of, [&](int route, int expert) {
    if (expert >= 0 && call.pieces.remainder(expert) == 0) count_route(route, call.pieces.divide(expert));
  });
  __syncthreads();
  const int count = first_rows[own] + counts[own];  // The same for all of its pieces.
  for (int piece = 0; piece < pieces; ++piece) next_ranks[own * pieces + piece] = first_rows[own];
  const int in_line = packing.block_rows.divide(packing.tallest_first ? count : count + height - 1);
  const int left_over = max(count - in_line * height, 0);
  const int height_class = left_over > 0 ? packing.block_rows.divide((left_over - 1) * kHeightClasses) : 0;
  int last_block = left_over > 0 ? atomicAdd(&height_counts[height_class], pieces) : 0;
  int first_row = 0;
  int first_block = 0;
  int blocks = 0;
  Scan(scans[0]).ExclusiveSum(count * pieces, first_row);
  Scan(scans[1]).ExclusiveSum(in_line * pieces, first_block, blocks);
  counts[own] = count;
  first_rows[own] = first_row;
  __syncthreads();
  for (int other = kHeightClasses - 1; other >= 0; --other) {
    if (other == height_class) last_block += blocks;
    blocks += height_counts[other];
  }
  if (own == 0 && begin == 0) *packing.block_count = blocks;
  if (packing.counters != nullptr && begin == 0) {
    for (int i = own; i <= blocks; i += kThreads) packing.counters[i] = 0;
  }
  for (int piece = 0; piece < pieces && begin == 0; ++piece, first_row += count) {
    const int expert = own * pieces + piece;
    for (int i = 0; i < in_line; ++i)
      packing.blocks[first_block++] = {expert, first_row + i * height, min(count - i * height, height)};
    if (left_over > 0) packing.blocks[last_block++] = {expert, first_row + in_line * height, left_over};
  }

  for_own_routes(begin, min(begin + share, call.routes()), expert_of, [&](int route, int expert) {
    if (expert < 0) {
      packing.places[route] = {-1, 0, 0};
      return;
    }
    const int whole = call.pieces.divide(expert);
    const int piece = expert - whole * pieces;
    const int rank = atomicAdd(&next_ranks[expert], 1);
    const int row = first_rows[whole] + piece * counts[whole] + rank;
    packing.places[route] = {expert, row, rank};
    if (packing.sources != nullptr) packing.sources[row] = call.slots.divide(route);
  });
}

}  // namespace

void launch_packing(const Call& call, const Packing& packing, Stream stream) {
  if (call.routes() <= FewRoutes::kMax)
    return launch_kernel<pack_few_routes>({1, Warpgroup::kThreads}, stream, call, packing);
  constexpr int kMaxBlocks = 32;
  const int share = round_up(std::max(2 * kThreads, ceil_div(call.routes(), kMaxBlocks)), call.slots.value);
  launch_kernel<pack_routes>({static_cast<unsigned>(ceil_div(call.routes(), share)), kThreads}, stream, call,
                             packing, share);
}

}  // namespace samebits::moe
