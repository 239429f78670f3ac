// A decoder whose last step runs on Hopper's tensor cores, which idle where rows are few. One mma by a matrix
// that selects does the arithmetic of four weights and packs them, in place of four to six instructions. Its
// sums are exact until they round to f16, so the bits are the codebook's. Beside wgmma it is slower.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/gemm/exl3/kernels/trellis.cuh"

namespace samebits::exl3 {

// For the whole warp.
template <class Format>
class TensorDecoder {
 public:
  __device__ __forceinline__ explicit TensorDecoder(const Codebook& codebook)
      : codebook_(Format::constants(codebook)), left_(selection(0)), right_(selection(1)) {}

  [[nodiscard]] __device__ __forceinline__ ptx::Matrices fragment(const typename Format::Stream& stream,
                                                                  int step) const {
    ptx::Matrices weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto at = [&](int place) { return operand(stream, step, half * 2 + place); };
      const uint2 pairs = ptx::mma_16x8x16_in_f16({{at(0), at(4), at(1), at(5)}}, left_, right_, kAddend);
      weights.pairs[2 * half] = pairs.x;
      weights.pairs[2 * half + 1] = pairs.y;
    }
    return weights;
  }

 private:
  static constexpr bool kIsMul1 = Format::kKind == Decoder::mul1;
  // Read as f16, twice a byte sum q is q * 2^-23. So mul1's factor is 2^23 times the codebook's, and its
  // addend takes in the 1024 that the codebook adds to q.
  static constexpr std::uint32_t kFactor = kIsMul1 ? 0x7AEE : 0x3C003C00;
  static constexpr std::uint32_t kAddend = kIsMul1 ? 0xC2E8C2E8 : 0;
  // Of a step's eight states; the others are left to the shifter.
  static constexpr int kStatesByDotProduct = kIsMul1 ? 0 : Format::kSharesShifts ? 5 : 7;

  // Sends a lane's left or right operand to the low or the high half of its own result.
  static __device__ __forceinline__ std::uint32_t selection(unsigned half) {
    const unsigned lane = threadIdx.x % 32;
    return ptx::computed_once(lane / 4 == lane % 4 * 2 + half ? kFactor : 0);
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t operand(const typename Format::Stream& stream,
                                                                 int step, int place) const {
    const std::uint32_t state = Format::state(stream, step * 8 + place, place < kStatesByDotProduct);
    return kIsMul1 ? __dp4a(state * kMul1Multiplier, 0x02020202U, 0U) : halves_to_sum(state, codebook_);
  }

  Codebook codebook_;
  std::uint32_t left_;
  std::uint32_t right_;
};

// The same interface on the integer and f16 pipes alone.
template <class Format>
class PlainDecoder {
 public:
  __device__ __forceinline__ explicit PlainDecoder(const Codebook& codebook) : codebook_(codebook) {}

  [[nodiscard]] __device__ __forceinline__ ptx::Matrices fragment(const typename Format::Stream& stream,
                                                                  int step) const {
    return Format::fragment(stream, step, codebook_);
  }

 private:
  const Codebook& codebook_;
};

template <class Format, bool OnTensorCores>
using DecoderOf = std::conditional_t<OnTensorCores, TensorDecoder<Format>, PlainDecoder<Format>>;

}  // namespace samebits::exl3
