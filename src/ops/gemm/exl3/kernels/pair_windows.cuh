// A decoder for a width that is known only at run time, in two parts. The first cuts a lane's run into a word
// for each pair of weights, and is short. The second is the same for every width, so a kernel needs only one
// copy of it.
#pragma once

#include <cstdint>

#include "ops/gemm/exl3/kernels/trellis.cuh"

namespace samebits::exl3 {

// Each word ends with a pair's second state. Its first state ends a few bits earlier.
class PairWindows {
 public:
  // From the same run of neighbouring tiles. For the whole warp.
  template <int Tiles>
  static __device__ __forceinline__ void read(const std::byte* run, int half_bits,
                                              PairWindows (&windows)[Tiles]) {
    read_among<8, 6, 10, 12, 4, 7, 5, 16, 14, 3, 2>(run, half_bits, windows);
  }

  // As Trellis::fragment, and like it shared out between the two integer pipes.
  template <bool Mul1>
  [[nodiscard]] __device__ __forceinline__ ptx::Matrices fragment(int step, int half_bits,
                                                                  const Codebook& codebook) const {
    const int gap = (half_bits + 1) / 2;
    const std::uint32_t raise = ptx::computed_once(0x10000U >> gap);  // Or it would become a shift.
    const auto pair = [&](int index) {
      const std::uint32_t word = words_[step * kInStep + index];
      if constexpr (Mul1) return mul1_pair(word >> gap & 0xFFFF, word & 0xFFFF, false);
      return sum_pair(__dp2a_lo(word * raise, 0x0100U, 0U), __dp2a_lo(word, 0x0001U, 0U), codebook);
    };
    return {{pair(0), pair(2), pair(1), pair(3)}};
  }

 private:
  static constexpr int kInStep = 4;

  template <int HalfBits, class Stream>
  static __device__ __forceinline__ PairWindows of(const Stream& stream) {
    PairWindows windows;
#pragma unroll
    for (int pair = 0; pair < 4 * kInStep; ++pair) {
      const int end = 32 + (pair + 1) * HalfBits;
      const int word = (end - 1) / 32;
      const int after = (word + 1) * 32 - end;
      windows.words_[pair] = after == 0 ? stream.words[word]
                                        : __funnelshift_r(stream.words[word], stream.words[word - 1], after);
    }
    return windows;
  }

  template <int First, int... Rest, int Tiles>
  static __device__ __forceinline__ void read_among(const std::byte* run, int half_bits,
                                                    PairWindows (&windows)[Tiles]) {
    if constexpr (sizeof...(Rest) > 0) {
      if (half_bits != First) return read_among<Rest...>(run, half_bits, windows);
    }
    using Format = Trellis<First, Decoder::mul1>;
#pragma unroll
    for (int i = 0; i < Tiles; ++i)
      windows[i] = of<First>(Format::open(Format::load(run + i * kTileSize * First)));
  }

  std::uint32_t words_[4 * kInStep];
};

}  // namespace samebits::exl3
