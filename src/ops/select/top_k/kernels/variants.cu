// The variants of top-k.
#include <bit>

#include "core/launch.cuh"
#include "ops/select/top_k/kernels/plain_kernel.cuh"
#include "ops/select/top_k/kernels/tile_kernel.cuh"
#include "ops/select/top_k/op.hpp"

namespace samebits::top_k {
namespace {

void launch_plain(const TopK& op, const Launch& launch) {
  launch_kernel<choose_plainly>({.blocks = dim3(op.scores.shape[0]), .threads = dim3(kPlainThreads)},
                                launch.stream, call_of(op));
}

template <unsigned Blocks, unsigned Threads, unsigned Scores>
constexpr Variant<TopK> tiled(std::string_view name) {
  static_assert(std::has_single_bit(Blocks * Threads * Scores), "a Partition holds logarithms");
  static_assert(Blocks <= kMaxClusterBlocks && Threads >= kWarpLanes && Threads <= kMaxTileThreads);
  const auto launch_partition = [](const TopK& op, const Launch& launch) {
    launch_tiles<Scores, (Blocks > 1)>(op, {std::countr_zero(Blocks), std::countr_zero(Threads * Scores)},
                                       launch.stream);
  };
  // In a cluster, more than half of the blocks must have a tile of the widest row.
  const auto supports = [](const TopK& op) {
    return op.scores.shape[0] <= INT32_MAX / Blocks && op.scores.shape[1] > Blocks / 2 * Threads * Scores;
  };
  return only_in<TopK>(Blocks > 1 ? Sets::hopper : Sets::both, {name, launch_partition, supports});
}

}  // namespace

std::span<const Variant<TopK>> kernels() {
  static constexpr Variant<TopK> kVariants[] = {
      {"plain", launch_plain},
      tiled<1, 256, 8>("block_256x8"),
      tiled<1, 1024, 8>("block_1024x8"),
      tiled<1, 512, 16>("block_512x16"),
      tiled<2, 512, 16>("cluster_2x512x16"),
      tiled<4, 256, 8>("cluster_4x256x8"),
      tiled<4, 512, 16>("cluster_4x512x16"),
      tiled<8, 256, 16>("cluster_8x256x16"),
      tiled<8, 512, 16>("cluster_8x512x16"),
      tiled<8, 1024, 8>("cluster_8x1024x8"),
  };
  return kVariants;
}

}  // namespace samebits::top_k
