// The consecutive scores of a tile that one thread holds in registers, as ranks.
#pragma once

#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/select/top_k/kernels/search.cuh"
#include "ops/select/top_k/op.hpp"

namespace samebits::top_k {

template <int Scores>
class Run {
 public:
  static_assert(Scores % kVecSize == 0 && Scores <= 32,
                "a run is whole vectors, and has a bit in a word for each score");

  // Starts the loads from index `first` on. They stay inside the row's width, but may pass its length.
  __device__ __forceinline__ void fetch(const Call& call, unsigned row, int first) {
    first_ = first;
    const std::byte* scores = call.scores.row(row);
    const bool is_whole_and_aligned =
        first + Scores <= call.width && reinterpret_cast<std::uintptr_t>(scores) % sizeof(uint4) == 0;
    const auto load = [&]<bool Vector>(std::bool_constant<Vector>) {
#pragma unroll
      for (int i = 0; i < kVecs; ++i)
        vecs_[i] = load_raw<Vector>(scores, call.scores.dtype, first + i * kVecSize, call.width);
    };
    is_whole_and_aligned ? load(std::true_type{}) : load(std::false_type{});
  }

  // Replaces the fetched scores by their ranks. From here on, the run must start before the row's length.
  __device__ __forceinline__ void rank(DType dtype, int length) {
#pragma unroll
    for (RawVec8& vec : vecs_) {
      const Vec8 scores = widen(vec, dtype);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) vec.words[i] = rank_of(scores[i]);
    }
    if (first_ + Scores <= length) return;
#pragma unroll
    for (int i = 1; i < Scores; ++i) {
      if (first_ + i >= length) at(i) = kAbsent;
    }
  }

  [[nodiscard]] __device__ __forceinline__ int first() const { return first_; }

  template <bool Clustered>
  __device__ __forceinline__ void count(const Interval& interval, Search<Clustered>& search) {
#pragma unroll
    for (int i = 0; i < Scores; ++i) search.count(interval, at(i));
  }

  __device__ __forceinline__ AboveAndTied masks(const Interval& interval) {
    std::uint32_t above = 0;
    std::uint32_t at_least = 0;
#pragma unroll
    for (int i = 0; i < Scores; ++i) {
      if (at(i) > interval.low + interval.span) above |= 1U << i;
      if (at(i) >= interval.low) at_least |= 1U << i;
    }
    return {above, at_least ^ above};
  }

 private:
  static constexpr int kVecs = Scores / kVecSize;

  __device__ __forceinline__ Rank& at(int i) { return vecs_[i / kVecSize].words[i % kVecSize]; }

  RawVec8 vecs_[kVecs];
  int first_ = -1;
};

}  // namespace samebits::top_k
