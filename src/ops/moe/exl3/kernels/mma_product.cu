// FC1 and FC2 in the portable tiles. Several blocks share an SM, and hide each other's search for a task.
#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/mma_tile.cuh"
#include "ops/moe/exl3/kernels/layer.hpp"
#include "ops/moe/exl3/kernels/tasks.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::exl3_moe {
namespace {

using exl3::kHadamardSize;
using exl3::MmaTile;

constexpr int kTilesInTask = kTaskColumns / kHadamardSize;

template <int Rows>
__global__ void __launch_bounds__(MmaTile<Rows>::kThreads, MmaTile<Rows>::kBlocksOnSm)
    mma_product(const __grid_constant__ Layer layer, const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  ptx::wait_for_prior_kernels();
  const Task whole = find_task(layer, product, __ldcg(layer.packing.block_count),
                               static_cast<int>(blockIdx.x / kTilesInTask));
  const int first_column = static_cast<int>(blockIdx.x % kTilesInTask) * kHadamardSize;
  if (whole.k_blocks <= 0 || first_column >= whole.columns) return;

  const exl3::MmaTask task{.weights = whole.weights + first_column * whole.half_bits,
                           .input = whole.input,
                           .tile_row_bytes = whole.tile_row_bytes,
                           .input_row_bytes = kKBlockRowBytes,
                           .input_k_block_bytes = product.k_block_bytes,
                           .input_is_swizzled = true,
                           .rows = whole.rows,
                           .k_blocks = whole.k_blocks,
                           .segment_k_blocks = whole.segment_k_blocks,
                           .half_bits = whole.half_bits,
                           .codebook = layer.experts.codebook};
  MmaTile<Rows> tile(task, ptx::computed_once(shared_memory));
  tile.multiply();
  tile.store(whole.sums + first_column + tile.own_column(), product.columns, kVecSize / 2);
}

}  // namespace

template <int Rows>
void launch_mma_product(const Layer& layer, const Product& product, const Launch& launch) {
  const int tasks_for_block =
      product.column_groups.value * (product.is_fc1 ? 2 : 1) * (product.split ? exl3::kMaxSegments : 1);
  const Grid grid{static_cast<unsigned>(layer.max_blocks * tasks_for_block * kTilesInTask),
                  MmaTile<Rows>::kThreads, MmaTile<Rows>::shared_bytes(layer.experts.max_half_bits)};
  launch_kernel<mma_product<Rows>>(grid, launch.stream, layer, product);
}

template void launch_mma_product<16>(const Layer&, const Product&, const Launch&);
template void launch_mma_product<32>(const Layer&, const Product&, const Launch&);
template void launch_mma_product<64>(const Layer&, const Product&, const Launch&);

}  // namespace samebits::exl3_moe
