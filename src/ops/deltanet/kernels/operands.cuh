// The delta rule's products: their operands in registers and in shared memory, and their sums.
#pragma once

#include <cstdint>

#include "ops/deltanet/order.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/mma.cuh"

namespace samebits::deltanet {

// One step's operand. A second term is what narrowing took from the first.
template <int Terms>
struct Operand {
  ptx::Matrices terms[Terms];
};

// Calls add(the left operand's term, the right one's) for the products of one step, in their order.
template <int Terms, class Add>
__device__ __forceinline__ void for_each_product(const Add& add) {
  if constexpr (Terms == 2) {
    add(1, 0);
    add(0, 1);
  }
  add(0, 0);
}

// Returns a pair of values narrowed, and leaves in them what that took.
template <class Half>
__device__ __forceinline__ std::uint32_t take_term(float& first, float& second) {
  const std::uint32_t pair = narrow_pair<Half>(first, second);
  first -= widen(Half{static_cast<std::uint16_t>(pair)});
  second -= widen(Half{static_cast<std::uint16_t>(pair >> 16)});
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

  template <class Half = F16, int Terms>
  __device__ __forceinline__ void add(const Operand<Terms>& left, const Operand<Terms>& right) {
    for_each_product<Terms>([&](int of_left, int of_right) {
      const std::uint32_t* pairs = right.terms[of_right].pairs;
      ptx::mma_16x8x16<Half>(halves[0], left.terms[of_left], pairs[0], pairs[1]);
      ptx::mma_16x8x16<Half>(halves[1], left.terms[of_left], pairs[2], pairs[3]);
    });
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
  __device__ __forceinline__ void put(int row, int column, float x) {
#pragma unroll
    for (int term = 0; term < Terms; ++term) {
      const Half taken = narrow<Half>(x);
      reinterpret_cast<Half*>(&vecs[term][column / kVecSize][row])[column % kVecSize] = taken;
      x -= widen(taken);
    }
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
