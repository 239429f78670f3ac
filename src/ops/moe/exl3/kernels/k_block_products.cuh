// A math warp's product over one segment of K, from the ring. Warp w decodes tile column w, and each decoded
// fragment serves all Height rows. A row's sums never meet another row's, and mma.sync rounds as wgmma does,
// so the height changes no bit.
#pragma once

#include "ops/gemm/exl3/kernels/tensor_decoder.cuh"
#include "ops/moe/exl3/kernels/product_memory.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace samebits::exl3_moe {

// Adds a k-block to the sums with mma.sync. decode(step) gives the weights.
template <int Height, class Decode>
__device__ __forceinline__ void add_by_warp(ptx::Fragment<Height>& sums, const std::byte* rows,
                                            const Decode& decode) {
  constexpr int kTiles = Height / 8;
  auto& tiles = reinterpret_cast<float(&)[kTiles][4]>(sums.values);
  const unsigned lane = threadIdx.x % 32;
  const unsigned piece = lane % 8 * kKBlockRowBytes + (lane / 8 ^ lane % 8) * 16;
  ptx::Matrices two_steps[kTiles];
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const ptx::Matrices weights = decode(step);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if (step % 2 == 0)
        two_steps[i] = ptx::load_matrices(rows + (piece ^ step * 32) + i * 8 * kKBlockRowBytes);
      ptx::mma_16x8x16<F16>(tiles[i], weights, two_steps[i].pairs[step % 2 * 2],
                            two_steps[i].pairs[step % 2 * 2 + 1]);
    }
  }
}

// The same with wgmma. While it runs, the scheduler's other three warps decode.
template <int Height, class Decode>
__device__ __forceinline__ void add_by_warpgroup(ptx::Fragment<Height>& sums, ptx::SwizzledRows rows,
                                                 bool keep, const Decode& decode) {
  constexpr int kAtOnce = Height <= 80 ? 4 : Height <= 112 ? 2 : 1;  // As registers allow.
#pragma unroll
  for (int step = 0; step < 4; step += kAtOnce) {
    ptx::Matrices weights[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) weights[i] = decode(step + i);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      ptx::wgmma_step(sums, weights[i], rows + (step + i) * ptx::kWgmmaStepBytes, keep || step + i > 0);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }
}

// Where this lane's run lies in a k-block, as exl3::Trellis places it.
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

  // There is at least one k-block.
  template <int HalfBits, exl3::Decoder Kind, int Height>
  __device__ __forceinline__ void sum(unsigned run, int k_blocks, ptx::Fragment<Height>& sums) {
    using Format = exl3::Trellis<HalfBits, Kind>;
    constexpr bool kByWarp = Rows != kTallRows;
    constexpr int kNumKBlocks = ProductMemory<Rows>::kStageKBlocks;

    const exl3::DecoderOf<Format, kByWarp> decoder(codebook_);
    if constexpr (kByWarp) sums = {};

    ptx::StageBarriers* held = nullptr;
    int left = k_blocks;
    // A loop that could be skipped would need sums to start from, and the compiler would set them amid
    // wgmmas.
#pragma unroll 1
    do {
      const int stage = stage_.index;
      ptx::StageBarriers* barriers = memory_.control().stages + stage;
      barriers->full.wait(stage_.lap);
      const auto load = [&](int place) {
        return Format::load(memory_.start + (ring_.weights(stage) + run) +
                            place * 4 * tile_row_pitch(HalfBits));
      };
      auto words = load(0);
      // An arrival can overtake an ldmatrix, which then reads the refill. The compiler would move the two
      // together, so a stage is kept until the next one's turn.
      if (kByWarp && left < k_blocks) held->empty.arrive();
#pragma unroll
      for (int i = 0; i < kNumKBlocks; ++i) {
        if (i > 0 && i >= left) break;
        const auto stream = Format::open(words);
        if (i + 1 < kNumKBlocks) words = load(i + 1);
        const auto decode = [&](int step) { return decoder.fragment(stream, step); };
        if constexpr (kByWarp) {
          add_by_warp(sums, memory_.input(stage * kNumKBlocks + i), decode);
        } else {
          const auto rows =
              ptx::SwizzledRows::at(memory_.input(0)).skip_rows((stage * kNumKBlocks + i) * Rows);
          add_by_warpgroup(sums, rows, i > 0 || left < k_blocks, decode);
        }
      }
      held = barriers;
      if (!kByWarp) held->empty.arrive();
      stage_.advance(ring_.stages);
      left -= kNumKBlocks;
    } while (left > 0);

    if constexpr (!kByWarp) sums.pin();
    if (kByWarp) held->empty.arrive();
  }

 private:
  ProductMemory<Rows> memory_;
  const Ring& ring_;
  const exl3::Codebook& codebook_;
  ptx::Stage stage_;
};

}  // namespace samebits::exl3_moe
