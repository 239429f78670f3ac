// A math warp's product over one segment of K, from the ring. Warp w decodes tile column w, and each decoded
// fragment serves all Height rows. A row's sums never meet another row's, and mma.sync rounds as wgmma does,
// so the height changes no bit.
#pragma once

#include "ops/exl3/trellis.cuh"
#include "ops/exl3_moe/product_memory.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace samebits::exl3_moe {

// Up to here mma.sync is the faster: wgmma's waits cost some 50 cycles a slab.
inline constexpr int kMaxWarpHeight = 32;

// Where this lane's run lies in a slab, as exl3::Trellis places it.
__device__ __forceinline__ unsigned own_run(unsigned half_bits) {
  const unsigned thread = threadIdx.x;
  return thread % 4 * tile_row_pitch(static_cast<int>(half_bits)) + thread / 32 * 16 * half_bits +
         thread % 32 / 4 * half_bits / 2 * 4;
}

template <int Rows>
class RingReader {
 public:
  __device__ __forceinline__ RingReader(ProductMemory<Rows> memory, const Ring& ring,
                                        const exl3::Codebook& codebook)
      : memory_(memory), ring_(ring), codebook_(codebook) {}

  // There is at least one slab.
  template <int HalfBits, bool Mul1, int Height>
  __device__ __forceinline__ void sum(unsigned run, int slabs, ptx::Fragment<Height>& sums) {
    if constexpr (Height <= kMaxWarpHeight) {
      sum_by_warp<exl3::Trellis<HalfBits, Mul1>>(run, slabs, sums);
    } else {
      sum_by_warpgroup<exl3::Trellis<HalfBits, Mul1>>(run, slabs, sums);
    }
  }

 private:
  template <class Format>
  __device__ __forceinline__ typename Format::Stream await_weights(unsigned run) const {
    memory_.control().stages[stage_.index].full.wait(stage_.lap);
    return Format::open(Format::load(memory_.start + (ring_.weights(stage_.index) + run)));
  }

  __device__ __forceinline__ void release(int stage) const {
    if (ptx::elect_one()) memory_.control().stages[stage].empty.arrive();
  }

  template <class Format, int Height>
  __device__ __forceinline__ void sum_by_warp(unsigned run, int slabs, ptx::Fragment<Height>& sums) {
    constexpr int kTiles = Height / 8;
    const unsigned lane = threadIdx.x % 32;
    const unsigned piece = lane % 8 * kSlabRowBytes + (lane / 8 ^ lane % 8) * 16;
    auto& tiles = reinterpret_cast<float(&)[kTiles][4]>(sums.values);
    sums = {};
#pragma unroll 1
    do {
      const auto stream = await_weights<Format>(run);
      ptx::Matrices two_steps[kTiles];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        if (step % 2 == 0) {
#pragma unroll
          for (int i = 0; i < kTiles; ++i)
            two_steps[i] =
                ptx::load_matrices(memory_.input(stage_.index) + (piece ^ step * 32) + i * 8 * kSlabRowBytes);
        }
        const ptx::Matrices weights = Format::fragment(stream, step, codebook_);
#pragma unroll
        for (int i = 0; i < kTiles; ++i)
          ptx::mma_16x8x16<F16>(tiles[i], weights, two_steps[i].pairs[step % 2 * 2],
                                two_steps[i].pairs[step % 2 * 2 + 1]);
      }
      release(stage_.index);
      stage_.advance(ring_.stages);
    } while (--slabs > 0);
  }

  // There are no registers to decode a step while the one before runs. The scheduler's other three warps fill
  // the gap.
  template <class Format, int Height>
  __device__ __forceinline__ void sum_by_warpgroup(unsigned run, int slabs, ptx::Fragment<Height>& sums) {
    int slab = 0;
    // A loop that could be skipped would need sums to start from, and the compiler would set them amid
    // wgmmas.
#pragma unroll 1
    do {
      const auto stream = await_weights<Format>(run);
      const auto inputs = ptx::SwizzledRows::at(memory_.input(0)).skip_rows(stage_.index * Rows);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const ptx::Matrices weights = Format::fragment(stream, step, codebook_);
        ptx::wgmma_fence();
        ptx::wgmma_step(sums, weights, inputs + step * ptx::kWgmmaStepBytes, slab > 0 || step > 0);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
      }
      release(stage_.index);
      stage_.advance(ring_.stages);
    } while (++slab < slabs);
    sums.pin();
  }

  ProductMemory<Rows> memory_;
  const Ring& ring_;
  const exl3::Codebook& codebook_;
  ptx::Stage stage_;
};

}  // namespace samebits::exl3_moe
