// When a warp loads the k-blocks that it decodes. A policy's walk() calls use(load(i), i) for each i below
// count in order, and meanwhile() once before the first use. The count is at least 1.
#pragma once

#include "ptx/registers.cuh"

namespace samebits::exl3 {

// Loads the next Batch k-blocks while it decodes the current ones, and never loads past the last. Two batches
// take turns in place. All loads share a scoreboard, so waiting for one batch after starting the next would
// wait for both.
template <int Batch>
struct LoadAhead {
  template <class Load, class Meanwhile, class Use>
  static __device__ __forceinline__ void walk(int count, const Load& load, const Meanwhile& meanwhile,
                                              const Use& use) {
    using Loaded = decltype(load(0));
    // Wider k-blocks would not fit in the registers, and take longer to arrive anyway.
    constexpr int kBatch = sizeof(Loaded) <= 16 ? Batch : 1;
    Loaded ahead[2][kBatch];
    const int batched = count / kBatch * kBatch;
    const unsigned hidden_zero = ptx::computed_once(count) >> 30;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ahead[0][i] = load(min(i, count - 1));
    meanwhile();
    const auto take_turn = [&](int turn, int first) {
      // It seems to depend on this batch, which puts the wait first. Loading the last batch again is cheaper
      // than a branch.
      const auto next =
          static_cast<int>(min(first + kBatch, batched - kBatch) | (ahead[turn][0].words[0] & hidden_zero));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ahead[1 - turn][i] = load(next + i);
      __syncwarp();  // Keeps the compiler from moving the loads down among the decoding.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) use(ahead[turn][i], first + i);
    };
#pragma unroll 1
    for (int first = 0; first < batched; first += 2 * kBatch) {
      take_turn(0, first);
      if (first + kBatch >= batched) break;
      take_turn(1, first + kBatch);
    }
#pragma unroll 1
    for (int k_block = batched; k_block < count; ++k_block) use(load(k_block), k_block);
  }
};

// The same for a kernel that says when: use(loaded, i, load_more) calls load_more() once it has touched
// `loaded`. A copy between the batches could land in the middle of a wgmma pipeline.
template <int Batch>
struct LoadInTurns {
  template <class Load, class Meanwhile, class Use>
  static __device__ __forceinline__ void walk(int count, const Load& load, const Meanwhile& meanwhile,
                                              const Use& use) {
    using Loaded = decltype(load(0));
    constexpr int kBatch = sizeof(Loaded) <= 24 ? Batch : 1;
    Loaded ahead[2][kBatch];
    const auto load_batch = [&](int turn, int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ahead[turn][i] = load(min(first + i, count - 1));
    };
    load_batch(0, 0);
    meanwhile();
#pragma unroll 1
    for (int first = 0;; first += 2 * kBatch) {
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        use(ahead[i / kBatch][i % kBatch], first + i, [&] {
          if (i % kBatch == 0) load_batch(1 - i / kBatch, first + i + kBatch);
        });
        if (first + i + 1 >= count) return;
      }
    }
  }
};

}  // namespace samebits::exl3
