// Decoding a slab of weights from shared memory, where it lies as four rows of 16 tiles. Math warp w takes
// tile column w, with its lanes placed as in exl3::Trellis.
#pragma once

#include "ops/exl3/trellis.cuh"
#include "ops/exl3_moe/layer.hpp"

namespace samebits::exl3_moe {

// The padding puts the four rows' runs in different banks.
__host__ __device__ constexpr int tile_row_pitch(int half_bits) { return kTaskColumns * half_bits + 32; }

__device__ __forceinline__ unsigned own_tile_offset(int half_bits) {
  return threadIdx.x % 4 * tile_row_pitch(half_bits) + threadIdx.x / 32 * 16 * half_bits;
}

template <int HalfBits, bool Mul1>
class FixedWidth {
  using Format = exl3::Trellis<HalfBits, Mul1>;
  static_assert(HalfBits % 2 == 0);

 public:
  __device__ __forceinline__ typename Format::Stream open(const std::byte* memory, unsigned slab) const {
    return Format::open(Format::load(memory + (slab + run_)));
  }

  static __device__ __forceinline__ ptx::Matrices fragment(const typename Format::Stream& stream, int step,
                                                           const exl3::Codebook& codebook) {
    return Format::fragment(stream, step, codebook);
  }

 private:
  unsigned run_ = own_tile_offset(HalfBits) + threadIdx.x % 32 / 4 * 2 * HalfBits;
};

// One decoder for all the rarer widths, as every further one costs the others registers. It reads the two
// words around each pair of states.
template <bool Mul1>
class AnyWidth {
 public:
  struct Stream {
    const std::byte* memory;
    unsigned tile;     // In bytes from `memory`.
    unsigned run_bit;  // In bits.
  };

  explicit __device__ __forceinline__ AnyWidth(int half_bits) : half_bits_(half_bits) {}

  __device__ __forceinline__ Stream open(const std::byte* memory, unsigned slab) const {
    const unsigned tile = slab + own_tile_offset(half_bits_);
    return {memory, tile, tile * 8 + threadIdx.x % 32 / 4 * 16 * half_bits_};
  }

  __device__ __forceinline__ ptx::Matrices fragment(const Stream& stream, int step,
                                                    const exl3::Codebook& codebook) const {
    const auto word_at = [&](unsigned byte) {
      return *reinterpret_cast<const std::uint32_t*>(stream.memory + byte);
    };
    const auto pair = [&](int index) {
      const unsigned last_bit = stream.run_bit + (step * 4 + index + 1) * half_bits_ - 1;
      const unsigned word = last_bit / 32 * 4;
      // The tile's bits form a ring.
      const unsigned before = (word == stream.tile ? word + 16 * half_bits_ : word) - 4;
      const std::uint32_t window = __funnelshift_r(word_at(word), word_at(before), ~last_bit);
      const std::uint32_t low = window >> (half_bits_ + 1) / 2 & 0xFFFF;
      const std::uint32_t high = window & 0xFFFF;
      return Mul1 ? exl3::mul1_pair(low, high, false) : exl3::sum_pair(low, high, codebook);
    };
    return {{pair(0), pair(2), pair(1), pair(3)}};
  }

 private:
  int half_bits_;
};

}  // namespace samebits::exl3_moe
