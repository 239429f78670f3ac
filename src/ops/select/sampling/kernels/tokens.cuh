// Where a block group finds a row's tokens: in the row itself, or in a short list of its best.
#pragma once

#include <span>

#include "ops/select/sampling/kernels/block_group.cuh"
#include "ops/select/sampling/order.hpp"
#include "ptx/prefetch.cuh"

namespace samebits::sampling {

static_assert(kVecSize == kCoarseTokens, "one call of the generator must serve a vector");

__device__ __forceinline__ float largest(const Vec8& logits) {
  float result = logits[0];
#pragma unroll
  for (int i = 1; i < kVecSize; ++i) result = fmaxf(result, logits[i]);
  return result;
}

// A thread's share of a row. Blocks take turns by the warp, so that each sees like tokens. Vector is as in
// vec8.cuh.
template <bool Vector>
class RowSlice {
 public:
  template <bool Clustered>
  __device__ __forceinline__ RowSlice(const float* row, int width, const BlockGroup<Clustered>& group)
      : row_(row), width_(width), stride_(group.blocks() * kThreads * kVecSize) {
    const int thread = static_cast<int>(threadIdx.x);
    const int warp = thread / kWarpLanes * group.blocks() + group.block();
    first_ = (warp * kWarpLanes + thread % kWarpLanes) * kVecSize;
  }

  // These two call visit(logits, first id), and fill a ragged end with -infinity. This one is for light work
  // on a row that is not yet in L1.
  template <class Visit>
  __device__ __forceinline__ void fetch_each_vec(const Visit& visit) const {
    constexpr int kInFlight = 8;  // A cluster of 8 then reads 262144 logits in one round trip.
#pragma unroll 1
    for (int first = first_; first < width_; first += kInFlight * stride_) {
      Vec8 loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = load(first + i * stride_);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * stride_ < width_) visit(loaded[i], first + i * stride_);
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_vec(const Visit& visit) const {
    constexpr int kPrefetchDistance = 4;  // A large batch does not stay in L2 between passes.
    Vec8 next = load(first_);
#pragma unroll 1
    for (int first = first_; first < width_; first += stride_) {
      const Vec8 logits = next;
      next = load(first + stride_);
      if (const int later = first + kPrefetchDistance * stride_; later < width_)
        ptx::prefetch_to_l2(row_ + later);
      visit(logits, first);
    }
  }

  // Calls visit(key) where is_marked(slot), which must not hold for a filling. Few are marked, so a loop that
  // reads them again is better than eight copies of `visit`.
  template <class IsMarked, class Visit>
  __device__ __forceinline__ void for_each_marked(int first, const IsMarked& is_marked,
                                                  const Visit& visit) const {
    int marks = 0;
#pragma unroll
    for (int slot = 0; slot < kVecSize; ++slot) marks |= is_marked(slot) ? 1 << slot : 0;
#pragma unroll 1
    for (; marks != 0; marks &= marks - 1) {
      const int id = first + __ffs(marks) - 1;
      visit(key_of(row_[id], id));
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Vec8 load(int id) const {
    if constexpr (Vector) {
      float4 low{};
      float4 high{};
      if (id < width_) low = reinterpret_cast<const float4*>(row_ + id)[0];
      if (id < width_) high = reinterpret_cast<const float4*>(row_ + id)[1];
      return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
      Vec8 logits;
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) logits[i] = id + i < width_ ? (row_ + id)[i] : -kInfinity;
      return logits;
    }
  }

  const float* row_;
  int width_;
  int stride_;
  int first_;
};

// All tokens from some logit up, in any order.
struct Shortlist {
  static constexpr unsigned kCapacity = 4096;

  Key keys[kCapacity];
  unsigned count;  // Past the capacity, the list is of no use.

  __device__ __forceinline__ void add(Key key) {
    const unsigned place = atomicAdd(&count, 1U);
    if (place < kCapacity) keys[place] = key;
  }
};

template <bool Vector>
struct Tokens {
  RowSlice<Vector> row;
  std::span<const Key> shortlist;  // Unless it is empty, it stands for the row.

  // Calls visit(key) for this thread's keys from `low` to `high`, which are those of finite logits.
  template <class Visit>
  __device__ __forceinline__ void for_each(Key low, Key high, const Visit& visit) const {
    const auto visit_inside = [&](Key key) {
      if (key >= low && key <= high) visit(key);
    };
    if (!shortlist.empty()) {
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < shortlist.size(); i += kThreads) visit_inside(shortlist[i]);
      return;
    }
    const float least = logit_of(low);
    const float most = logit_of(high);
    row.for_each_vec([&](const Vec8& logits, int first) {
      const auto is_near = [&](int slot) { return logits[slot] >= least && logits[slot] <= most; };
      row.for_each_marked(first, is_near, visit_inside);
    });
  }
};

}  // namespace samebits::sampling
