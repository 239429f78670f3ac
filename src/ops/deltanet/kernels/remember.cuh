// Copies a request's last rows into its ring.
#pragma once

#include <cstdint>

#include "ops/deltanet/op.hpp"

namespace samebits::deltanet {

template <class Piece>
int pieces_of_row(const Inputs& input) {
  return static_cast<int>(input.rows.columns * size_of(input.rows.dtype) / sizeof(Piece));
}

// A thread copies the same piece of each row.
template <class Piece>
__device__ __forceinline__ void remember(const Inputs& input, const Request& request, int piece) {
  constexpr int kDepth = 4;  // Loads in flight.
#pragma unroll 1
  for (int first = input.first_kept(request); first < request.end(); first += kDepth) {
    Piece values[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i < request.end()) values[i] = input.rows.row<Piece>(request.row_of(first + i))[piece];
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i < request.end())
        reinterpret_cast<Piece*>(input.kept(request.slot, first + i))[piece] = values[i];
    }
  }
}

}  // namespace samebits::deltanet
