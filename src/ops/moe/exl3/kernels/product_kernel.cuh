// A product as a launch of its own, and the roles that it shares with the persistent grid.
#pragma once

#include "core/launch.cuh"
#include "ops/moe/exl3/kernels/layer.hpp"
#include "ops/moe/exl3/kernels/loader.cuh"
#include "ops/moe/exl3/kernels/multiplier.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::exl3_moe {

// Calls one of these in each warp that has a role; the loaders in one lane.
template <int Rows, class Multiply, class Plan, class LoadWeights, class LoadRows>
__device__ __forceinline__ void take_role(const Multiply& multiply, const Plan& plan,
                                          const LoadWeights& load_weights, const LoadRows& load_rows) {
  constexpr bool kMovesRegisters = Rows == kTallRows;
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);
  if (warp < kMathWarps) {
    if constexpr (kMovesRegisters) ptx::grow_registers<112>();
    return multiply();
  }
  if constexpr (kMovesRegisters) ptx::shrink_registers<32>();
  if (warp == kMathWarps) return plan();
  if (!ptx::elect_one()) return;
  if (warp == kMathWarps + 1) load_weights();
  if (warp == kMathWarps + 2) load_rows();
}

// Short tiles leave registers for the row phases' blocks to wait beside them.
template <int Rows, exl3::Decoder Kind>
__global__ void __maxnreg__(Rows == kTallRows ? 96 : 80)
    product_kernel(const __grid_constant__ Layer layer, const __grid_constant__ Product product,
                   const __grid_constant__ Ring ring) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const ProductMemory<Rows> memory{ptx::computed_once(shared_memory)};
  if (threadIdx.x == 0) memory.control().init();
  __syncthreads();

  take_role<Rows>(
      [&]() __attribute__((always_inline)) {
        Multiplier<Rows, Kind>(memory, ring, layer.experts.codebook).multiply();
      },
      [&] {
        // Only FC1 can start before the packing is finished.
        if (product.is_fc1) ptx::wait_for_prior_kernels();
        ptx::Stage batch;
        memory.control().queue.write(layer, product, batch);
      },
      [&] { Loader<Rows>(memory, ring).load_weights(); },
      [&] {
        ptx::wait_for_prior_kernels();
        ptx::allow_next_kernel();
        Loader<Rows>(memory, ring).load_rows(product);
      });
}

template <int Rows>
void launch_product(const Layer& layer, const Product& product, const Launch& launch) {
  const Ring ring = ProductMemory<Rows>::ring_for(layer.experts);
  const Grid grid{static_cast<unsigned>(usable_sms(launch)), kProductThreads, ring.shared_bytes()};
  using enum exl3::Decoder;
  if (layer.experts.codebook.mul1)
    return launch_kernel<product_kernel<Rows, mul1>>(grid, launch.stream, layer, product, ring);
  if constexpr (Rows == kShortRows) {
    if (layer.experts.codebook.is_mcg())
      return launch_kernel<product_kernel<Rows, mcg>>(grid, launch.stream, layer, product, ring);
  }
  launch_kernel<product_kernel<Rows, summing>>(grid, launch.stream, layer, product, ring);
}

}  // namespace samebits::exl3_moe
