// wgmma with a right operand of fewer than eight rows, which take no more room than they need.
#pragma once

#include "ptx/wgmma.cuh"

namespace samebits::ptx {

// `Rows` rows in shared memory, interleaved in pieces of 16 bytes. wgmma reads eight rows all the same. The
// others are what follows, up to kOverreadBytes past the end, and reach only their own columns of the result.
template <int Rows>
struct InterleavedRows {
  static constexpr int kPieceBytes = 16;
  static constexpr int kOverreadBytes = 8 * kPieceBytes;

  std::byte* start;

  [[nodiscard]] __device__ __forceinline__ std::byte* at(int row, int byte) const {
    return start + (byte / kPieceBytes * Rows + row) * kPieceBytes + byte % kPieceBytes;
  }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t descriptor(int byte) const {
    constexpr std::uint64_t kPitch = Rows;  // From one piece of a row to the next, over 16.
    return kPitch << 32 | kPitch << 16 | (SwizzledRows::at(start) + byte * Rows).start;
  }
};

// As wgmma_k_block(), with the 128 bytes of `b` from `first_byte` on.
template <class Input, int Rows>
__device__ __forceinline__ void wgmma_k_block(Fragment<8>& sum, SwizzledRows a, InterleavedRows<Rows> b,
                                              int first_byte, bool keep) {
#pragma unroll
  for (int offset = 0; offset < 128; offset += kWgmmaStepBytes) {
    detail::Wgmma<Input, 8>::issue(sum.values, (a + offset).descriptor(), b.descriptor(first_byte + offset),
                                   keep || offset > 0);
  }
}

}  // namespace samebits::ptx
