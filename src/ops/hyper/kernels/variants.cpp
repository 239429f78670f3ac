#include "ops/hyper/op.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/kernel_set.hpp"
#include "ops/hyper/kernels/launches.hpp"

namespace samebits::hyper {
namespace {

template <bool Norms>
void launch_warps(const HyperMix& op, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace.data());
  const Mix mix = mix_of(op, workspace);
  if (!Norms) launch_norm<1>(mix, launch);
  launch_warp_products<Norms>(mix, launch);
}

template <class Tile, int NormStreams>
void launch_tiles(const HyperMix& op, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace.data());
  const Mix mix = mix_of(op, workspace);
  launch_norm<NormStreams>(mix, launch);
  launch_tile_down<Tile>(mix, launch);
  launch_gates(mix.gates(), launch);
  launch_tile_up(mix, launch);
}

template <int Rows, int NormStreams>
void launch_mma(const HyperMix& op, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace.data());
  const Mix mix = mix_of(op, workspace);
  launch_norm<NormStreams>(mix, launch);
  launch_mma_products<Rows>(mix, launch);
}

}  // namespace

std::span<const Variant<HyperMix>> mix_kernels() {
  static constexpr Variant<HyperMix> kVariants[] = {
      {"norming_warps", launch_warps<true>, nullptr, workspace_bytes, Sets::hopper},
      {"warps", launch_warps<false>, nullptr, workspace_bytes, Sets::hopper},
      {"narrow_tiles", launch_tiles<NarrowTile, 1>, nullptr, workspace_bytes, Sets::hopper},
      {"medium_tiles", launch_tiles<MediumTile, kStreams>, nullptr, workspace_bytes, Sets::hopper},
      {"wide_tiles", launch_tiles<WideTile, kStreams>, nullptr, workspace_bytes, Sets::hopper},
      {"mma_16", launch_mma<16, 1>, nullptr, workspace_bytes, Sets::portable},
      {"mma_64", launch_mma<64, kStreams>, nullptr, workspace_bytes, Sets::portable},
  };
  return kVariants;
}

// The finest cut of the down projection whose blocks all run at once.
std::string_view estimate_mix_variant(const HyperMix& op) {
  const std::int64_t rows = op.out.shape[0];
  const std::int64_t rank = op.down.shape[0];
  const int sms = gpu_info(op.out.device.index).sm_count;
  if (is_portable(op.out.device))
    return rows <= 16 || MmaTile<16>::down_blocks(rows, rank) <= sms ? "mma_16" : "mma_64";
  if (rows == 1) return "norming_warps";
  if (rows <= kWarpRows) return "warps";
  if (NarrowTile::blocks(rows, rank) <= sms) return "narrow_tiles";
  return MediumTile::blocks(rows, rank) <= sms ? "medium_tiles" : "wide_tiles";
}

}  // namespace samebits::hyper
#endif
