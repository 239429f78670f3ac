// When a warp loads the slabs that it decodes. A policy's walk() calls load(i) and then use(loaded, i) for
// i = 0 .. count - 1 in order, and meanwhile() once before the first use.
#pragma once

namespace samebits::exl3 {

// Loads the next Batch slabs while it decodes the current ones, and never loads past the last. A warp can only wait
// for all of its loads at once, so they start together, just after the batch before has arrived.
template <int Batch>
struct LoadAhead {
  template <class Load, class Meanwhile, class Use>
  static __device__ __forceinline__ void walk(int count, const Load& load, const Meanwhile& meanwhile, const Use& use) {
    using Loaded = decltype(load(0));
    Loaded next[Batch];
    // Loading the last slab again is cheaper than a branch.
    const auto load_batch = [&](int first) {
#pragma unroll
      for (int i = 0; i < Batch; ++i) next[i] = load(min(first + i, count - 1));
    };
    load_batch(0);
    meanwhile();
#pragma unroll 1
    for (int first = 0;; first += Batch) {
      Loaded current[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) current[i] = next[i];
      load_batch(first + Batch);
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        use(current[i], first + i);
        if (first + i + 1 >= count) return;
      }
    }
  }
};

}  // namespace samebits::exl3
