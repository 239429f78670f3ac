// The delta rule's products: their operands in registers and in shared memory, and their sums.
#pragma once

#include <cstdint>

#include "ops/deltanet/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/mma.cuh"

namespace samebits::deltanet {

inline constexpr int kSteps = kSize / 16;  // Of the tensor cores, over a head.

// One step's operand. A second term is what narrowing took from the first.
template <int Terms>
struct Operand {
  ptx::Matrices terms[Terms];
};

// Returns a pair of values narrowed, and leaves their second terms in them.
template <class Half>
__device__ __forceinline__ std::uint32_t take_term(float& first, float& second) {
  const std::uint32_t pair = narrow_pair<Half>(first, second);
  first = second_term(first, widen(Half{static_cast<std::uint16_t>(pair)}));
  second = second_term(second, widen(Half{static_cast<std::uint16_t>(pair >> 16)}));
  return pair;
}

template <class Half>
__device__ __forceinline__ uint4 take_term(Vec8& x) {
  return {take_term<Half>(x[0], x[1]), take_term<Half>(x[2], x[3]), take_term<Half>(x[4], x[5]),
          take_term<Half>(x[6], x[7])};
}

// A lane's part of 16 by 16 sums. Element i lies in row_of(i) and column_of(i).
struct Sums {
  static constexpr int kCount = 8;

  float halves[2][4] = {};

  static __device__ __forceinline__ int row_of(int i) {
    return static_cast<int>(threadIdx.x % kWarpLanes / 4) + i / 2 % 2 * 8;
  }
  static __device__ __forceinline__ int column_of(int i) {
    return static_cast<int>(threadIdx.x % 4 * 2) + i / 4 * 8 + i % 2;
  }
  __device__ __forceinline__ float& operator[](int i) { return halves[i / 4][i % 4]; }

  // Steps of a chain: over the operands' first terms, and over each second term with the other's first.
  template <class Half = F16, int Terms>
  __device__ __forceinline__ void add_first_terms(const Operand<Terms>& left, const Operand<Terms>& right) {
    add_product<Half>(left.terms[0], right.terms[0]);
  }
  template <class Half = F16>
  __device__ __forceinline__ void add_cross_terms(const Operand<2>& left, const Operand<2>& right) {
    add_product<Half>(left.terms[1], right.terms[0]);
    add_product<Half>(left.terms[0], right.terms[1]);
  }
  // A whole chain of one step.
  template <int Terms>
  __device__ __forceinline__ void add(const Operand<Terms>& left, const Operand<Terms>& right) {
    if constexpr (Terms == 1) {
      add_first_terms(left, right);
    } else {
      Sums cross;
      cross.add_cross_terms(left, right);
      add_first_terms(left, right);
#pragma unroll
      for (int i = 0; i < kCount; ++i) (*this)[i] = joined((*this)[i], cross[i]);
    }
  }
  // As a left operand.
  template <int Terms>
  [[nodiscard]] __device__ __forceinline__ Operand<Terms> narrowed() const {
    Sums rest = *this;
    Operand<Terms> operand;
#pragma unroll
    for (int i = 0; i < 4 * Terms; ++i)
      operand.terms[i / 4].pairs[i % 4] = take_term<F16>(rest[i % 4 * 2], rest[i % 4 * 2 + 1]);
    return operand;
  }

 private:
  template <class Half>
  __device__ __forceinline__ void add_product(const ptx::Matrices& left, const ptx::Matrices& right) {
    ptx::mma_16x8x16<Half>(halves[0], left, right.pairs[0], right.pairs[1]);
    ptx::mma_16x8x16<Half>(halves[1], left, right.pairs[2], right.pairs[3]);
  }
};

// The chains of `Count` products over a head. Operands of one term need only the first.
template <int Terms, int Count = 1, class Half = F16>
struct HeadSums {
  Sums early[Count];
  Sums late[Count];
  Sums cross[Count];

  static constexpr int kFirstLateStep = Terms == 2 ? kSteps / 2 : kSteps;

  __device__ __forceinline__ void add(int step, const Operand<Terms>& left, const Operand<Terms>& right,
                                      int product = 0) {
    if constexpr (Terms == 2) cross[product].template add_cross_terms<Half>(left, right);
    (step < kFirstLateStep ? early : late)[product].template add_first_terms<Half>(left, right);
  }
  // Leaves the totals in `early`.
  __device__ __forceinline__ void join() {
    if constexpr (Terms == 2) {
#pragma unroll
      for (int product = 0; product < Count; ++product) {
#pragma unroll
        for (int i = 0; i < Sums::kCount; ++i)
          early[product][i] = joined(early[product][i], cross[product][i]) + late[product][i];
      }
    }
  }
};

// Rows of so many vectors of 16-bit values. Eight rows of a vector are adjacent, as wgmma reads them without
// a swizzle. One more row spreads a row's vectors over the banks.
template <int Rows, int Vecs, int Terms, class Half = F16>
struct Tile {
  static constexpr int kVecBytes = (Rows + 1) * sizeof(uint4);

  uint4 vecs[Terms][Vecs][Rows + 1];

  __device__ __forceinline__ void put(int row, int vec, Vec8 x) {
#pragma unroll
    for (int term = 0; term < Terms; ++term) vecs[term][vec][row] = take_term<Half>(x);
  }
  // For a whole warp, as are the rest. They take the sixteen rows from `first`.
  __device__ __forceinline__ void put(int first, const Sums& sums) {
    const Operand<Terms> operand = sums.narrowed<Terms>();
#pragma unroll
    for (int i = 0; i < 4 * Terms; ++i) {
      reinterpret_cast<std::uint32_t*>(&vecs[i / 4][i / 2 % 2][first + Sums::row_of(2 * i)])[lane() % 4] =
          operand.terms[i / 4].pairs[i % 4];
    }
  }

  // A step's sixteen columns, as its left operand, or as its right one for eight rows and the next eight.
  [[nodiscard]] __device__ __forceinline__ Operand<Terms> left(int first, int step) const {
    return load<false>(first + lane() % 16, 2 * step + lane() / 16);
  }
  [[nodiscard]] __device__ __forceinline__ Operand<Terms> right(int first, int step) const {
    return load<false>(first + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2);
  }
  // The same for a step over the rows, whose results are those columns.
  [[nodiscard]] __device__ __forceinline__ Operand<Terms> right_transposed(int first, int step) const {
    return load<true>(first + lane() % 16, 2 * step + lane() / 16);
  }

 private:
  static __device__ __forceinline__ unsigned lane() { return threadIdx.x % kWarpLanes; }

  template <bool Transposed>
  [[nodiscard]] __device__ __forceinline__ Operand<Terms> load(unsigned row, unsigned vec) const {
    Operand<Terms> operand;
#pragma unroll
    for (int term = 0; term < Terms; ++term) {
      const uint4* own = &vecs[term][vec][row];
      operand.terms[term] = Transposed ? ptx::load_matrices_transposed(own) : ptx::load_matrices(own);
    }
    return operand;
  }
};

}  // namespace samebits::deltanet
