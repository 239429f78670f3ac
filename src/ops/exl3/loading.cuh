// When a warp loads the slabs that it decodes. A policy's walk() calls use(load(i), i) for i = 0 .. count - 1
// in order, and meanwhile() once before the first use. The count is at least 1.
#pragma once

namespace samebits::exl3 {

// Loads the next Batch slabs while it decodes the current ones, and never loads past the last. The compiler
// tends to make a warp wait for all of its loads at once, so they start together, just after the batch before
// arrived.
template <int Batch>
struct LoadAhead {
  template <class Load, class Meanwhile, class Use>
  static __device__ __forceinline__ void walk(int count, const Load& load, const Meanwhile& meanwhile,
                                              const Use& use) {
    using Loaded = decltype(load(0));
    // Wider slabs would not fit in the registers, and take longer to arrive anyway.
    constexpr int kBatch = sizeof(Loaded) <= 16 ? Batch : 1;
    Loaded next[kBatch];
    // Loading the last slab again is cheaper than a branch.
    const auto load_batch = [&](int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) next[i] = load(min(first + i, count - 1));
    };
    load_batch(0);
    meanwhile();
    int first = 0;
#pragma unroll 1
    for (; first + kBatch <= count; first += kBatch) {
      Loaded current[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) current[i] = next[i];
      load_batch(first + kBatch);
      __syncwarp();  // Keeps the compiler from moving the loads down among the decoding.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) use(current[i], first + i);
    }
#pragma unroll
    for (int i = 0; i < kBatch - 1; ++i) {
      if (first + i < count) use(next[i], first + i);
    }
  }
};

// The same for a kernel that says when: use(loaded, i, load_more) calls load_more() once it has touched
// `loaded`. Two batches take turns in place, as a copy between them could land in the middle of a wgmma
// pipeline.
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
