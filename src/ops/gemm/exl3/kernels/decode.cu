// Writes out the matrix of a trellis, through the decoder that the products use.
#include <array>

#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/trellis.cuh"
#include "ops/gemm/exl3/op.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::exl3 {
namespace {

constexpr int kWarps = kHadamardSize / kTileSize;

// One warp for each k-block of each tile column.
__global__ void __launch_bounds__(32 * kWarps)
    decode_k_blocks(const __grid_constant__ Weights weights, Matrix out) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int k_block = static_cast<int>(blockIdx.y);
  const int column_tile = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  const int first_row = k_block * kKBlockSize + lane % 4 * kTileSize;
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  ptx::Matrices steps[4];
  AllWidths::with_trellis(weights, [&]<class Format>(Format) {
    const auto stream = Format::open(Format::load(RunColumn(weights, k_block, column_tile)[0]));
#pragma unroll
    for (int step = 0; step < 4; ++step) steps[step] = Format::fragment(stream, step, weights.codebook);
  });
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int pair = i / 2 % 4;
    const auto bits = static_cast<std::uint16_t>(steps[i / 8].pairs[pair] >> (i % 2 * 16));
    out.row<F16>(first_row + i / 8 * 2 + pair / 2 * 8 +
                 i % 2)[column_tile * kTileSize + pair % 2 * 8 + lane / 4] = {bits};
  }
}

void launch_decode(const Exl3Decode& op, const Launch& launch) {
  const Weights weights = weights_of(op.trellis, op.codebook);
  const Matrix out = as_matrix(op.out);
  launch_kernel<decode_k_blocks>({dim3(weights.column_tiles / kWarps, weights.k_blocks), 32 * kWarps},
                                 launch.stream, weights, out);
}

}  // namespace

std::span<const Variant<Exl3Decode>> decode_variants() {
  static constexpr std::array<Variant<Exl3Decode>, 1> kVariants{{{"slabs", launch_decode}}};
  return kVariants;
}

}  // namespace samebits::exl3
