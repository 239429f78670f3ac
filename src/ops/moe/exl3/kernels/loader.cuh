// Filling the ring. Weights and rows have a thread each, so that weights can set out before the rows exist.
#pragma once

#include "ops/moe/exl3/kernels/product_memory.cuh"
#include "ptx/bulk_copy.cuh"

namespace samebits::exl3_moe {

template <int Rows>
class Loader {
 public:
  __device__ __forceinline__ Loader(ProductMemory<Rows> memory, const Ring& ring)
      : memory_(memory), ring_(ring) {}

  __device__ __forceinline__ void load_weights() {
    // An expert that fills tall tiles tends to have several, which find its weights in L2.
    constexpr ptx::Eviction kEviction = Rows == kTallRows ? ptx::Eviction::normal : ptx::Eviction::first;
    for_each_task([&](const Task& task, int k_blocks) {
      const std::byte* source = task.weights;
      const std::uint32_t stride = task.tile_row_bytes;
      const std::uint32_t bytes = task.columns * task.half_bits;
      const int pitch = tile_row_pitch(task.half_bits);
      for_each_k_block(task, k_blocks, 4 * bytes, [&](int place, ptx::Barrier& landed) {
        std::byte* target = memory_.start + ring_.weights(stage_.index) + place * 4 * pitch;
#pragma unroll
        for (int row = 0; row < 4; ++row, source += stride)
          ptx::load_bytes(target + row * pitch, source, bytes, landed, kEviction);
      });
    });
  }

  // The rest of a tile keeps whatever it held, which reaches only sums that are dropped.
  __device__ __forceinline__ void load_rows(const Product& product) {
    for_each_task([&](const Task& task, int k_blocks) {
      const std::byte* source = task.input;
      const std::uint32_t bytes = task.rows * kKBlockRowBytes;
      for_each_k_block(task, k_blocks, bytes, [&](int place, ptx::Barrier& landed) {
        ptx::load_bytes(memory_.input(stage_.index * kNumKBlocks + place), source, bytes, landed);
        source += product.k_block_bytes;
      });
    });
  }

 private:
  static constexpr int kNumKBlocks = ProductMemory<Rows>::kStageKBlocks;

  template <class Load>
  __device__ __forceinline__ void for_each_task(const Load& load) {
    memory_.control().queue.read(
        batch_, [](const Task& task) { return task.k_blocks; }, load);
  }

  // Calls load(place in the stage, barrier). No stage holds k-blocks of two segments.
  template <class Load>
  __device__ __forceinline__ void for_each_k_block(const Task& task, int k_blocks, std::uint32_t bytes,
                                                   const Load& load) {
    const int segment_k_blocks = task.segment_k_blocks;
#pragma unroll 1
    for (int in_segment = 0; k_blocks > 0; stage_.advance(ring_.stages)) {
      if (in_segment == 0) in_segment = min(k_blocks, segment_k_blocks);
      const int count = min(in_segment, kNumKBlocks);
      ptx::StageBarriers& barriers = memory_.control().stages[stage_.index];
      barriers.empty.wait(stage_.lap ^ 1);
#pragma unroll 1
      for (int place = 0; place < count; ++place) load(place, barriers.full);
      barriers.full.arrive_expecting(count * bytes);
      in_segment -= count;
      k_blocks -= count;
    }
  }

  ProductMemory<Rows> memory_;
  const Ring& ring_;
  ptx::Stage batch_;
  ptx::Stage stage_;
};

}  // namespace samebits::exl3_moe
