// Decoding a trellis in registers. A warp takes a k-block of one tile column at a time. Lane 4g + t decodes
// the run of 32 weights that makes columns g and g + 8 of the k-block's tile t, which are its operands for
// all four steps.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/gemm/exl3/kernels/codebooks.cuh"
#include "ops/gemm/exl3/kernels/problem.hpp"
#include "ptx/mma.cuh"
#include "ptx/registers.cuh"
#include "ptx/tma.cuh"

namespace samebits::exl3 {

// Decoding is bound by the integer pipes, not by memory. Shifts, masks and permutes share one, and multiplies
// and dot products another, each at half rate; every choice below evens out their loads.
template <int HalfBits, Decoder Kind>
struct Trellis {
  static constexpr int kHalfBits = HalfBits;
  static constexpr Decoder kKind = Kind;
  // States 16 bits apart share their shift, which leaves that pipe time for some of the byte sums.
  static constexpr bool kSharesShifts = 32 % HalfBits == 0;
  static constexpr int kRecordBytes = 16 * HalfBits;  // A tile's.
  static constexpr int kWords = (HalfBits + 1) / 2;
  static constexpr int kWordsInLoad = HalfBits % 8 == 0 ? 4 : HalfBits % 4 == 0 ? 2 : 1;

  struct Run {
    std::uint32_t words[kWords];
  };

  // The run's bits, behind a word that ends with the 16 bits before them.
  struct Stream {
    std::uint32_t words[kWords + 1];
  };

  // Where this lane's run lies in a k-block whose tiles are `pitch` bytes apart.
  static __device__ __forceinline__ unsigned run_offset(unsigned pitch) {
    return threadIdx.x % 4 * pitch + threadIdx.x % 32 / 4 * HalfBits / 2 * 4;
  }

  static __device__ __forceinline__ Run load(const std::byte* run) {
    struct alignas(4 * kWordsInLoad) Piece {
      std::uint32_t words[kWordsInLoad];
    };
    Run result;
#pragma unroll
    for (int i = 0; i < kWords; i += kWordsInLoad) {
      const Piece piece = reinterpret_cast<const Piece*>(run)[i / kWordsInLoad];
#pragma unroll
      for (int j = 0; j < kWordsInLoad; ++j) result.words[i + j] = piece.words[j];
    }
    return result;
  }

  // For the whole warp. The tile's bits form a ring, so the run before the first is the last.
  static __device__ __forceinline__ Stream open(const Run& run) {
    const unsigned lane = threadIdx.x % 32;
    Stream stream;
    stream.words[0] = __shfl_sync(0xFFFFFFFF, run.words[kWords - 1], static_cast<int>(lane + 28));
#pragma unroll
    for (int i = 0; i < kWords; ++i) stream.words[i + 1] = run.words[i];
    if constexpr (HalfBits % 2 == 1) {
      // At a half width, every second run starts in the middle of a word.
#pragma unroll
      for (int i = 0; i <= kWords; ++i) {
        stream.words[i] =
            __funnelshift_l(i < kWords ? stream.words[i + 1] : 0, stream.words[i], (lane & 4) * 4);
      }
    }
    return stream;
  }

  // The operand of one step, with the weight columns as its rows.
  static __device__ __forceinline__ ptx::Matrices fragment(const Stream& stream, int step,
                                                           const Codebook& codebook) {
    const auto pair = [&](int first) {
      const int t = step * 8 + first;
      if constexpr (Kind == Decoder::mul1) {
        return mul1_pair(state(stream, t, !kSharesShifts && first == 0), state(stream, t + 1, false),
                         kSharesShifts && first < 6);
      }
      return sum_pair(state(stream, t, true), state(stream, t + 1, true), constants(codebook),
                      Kind == Decoder::mcg && first < (kSharesShifts ? 2 : 4));
    };
    return {{pair(0), pair(4), pair(2), pair(6)}};
  }

  static __device__ __forceinline__ Codebook constants(const Codebook& codebook) {
    return Kind == Decoder::mcg ? Codebook{false, kMcgMultiplier, 0} : codebook;
  }

  static __device__ __forceinline__ std::uint32_t state(const Stream& stream, int t, bool by_dot_product) {
    const int end = 32 + (t + 1) * HalfBits / 2;
    const int word = (end - 1) / 32;
    const int after = (word + 1) * 32 - end;  // Bits of that word behind the state.
    const std::uint32_t both = after % 16 == 0
                                   ? stream.words[word]
                                   : __funnelshift_r(stream.words[word], stream.words[word - 1], after % 16);
    if (by_dot_product) return __dp2a_lo(both, after < 16 ? 0x0001U : 0x0100U, 0U);
    return after < 16 ? both & 0xFFFF : both >> 16;
  }
};

// Where this lane's runs lie in one tile column, from a first k-block on.
class RunColumn {
 public:
  __device__ __forceinline__ RunColumn(const Weights& weights, int first_k_block, int column_tile)
      : k_block_bytes_(ptx::computed_once(weights.k_block_bytes)) {
    const unsigned lane = threadIdx.x % 32;
    first_ = ptx::computed_once_global(
        weights.data + std::uint64_t{first_k_block * 4 + lane % 4} * (k_block_bytes_ / 4) +
        (column_tile * weights.record_bytes() + lane / 4 * weights.half_bits / 2 * 4));
  }

  __device__ __forceinline__ const std::byte* operator[](unsigned k_block) const {
    return first_ + std::uint64_t{k_block} * k_block_bytes_;
  }

  __device__ __forceinline__ void prefetch(int k_blocks) const {
#pragma unroll 4
    for (int k_block = 0; k_block < k_blocks; ++k_block) ptx::prefetch_to_l2((*this)[k_block]);
  }

 private:
  const std::byte* first_;
  std::uint32_t k_block_bytes_;
};

// Widths, in half bits, that share a kernel. It branches once around its inner loop, so every width gets
// constant offsets without a kernel of its own.
template <int... HalfBits>
struct Widths {
  static constexpr int kWidest = std::max({HalfBits...});

  static bool has(const Weights& weights) { return ((weights.half_bits == HalfBits) || ...); }

  // Calls body(Trellis<...>{}) for the weights' width and codebook. With TellsMcg, the usual two widths
  // get mcg's own decoder.
  template <bool TellsMcg = false, class Body>
  static __device__ __forceinline__ void with_trellis(const Weights& weights, const Body& body) {
    choose<TellsMcg, HalfBits...>(weights, body);
  }

 private:
  template <bool TellsMcg, int First, int... Rest, class Body>
  static __device__ __forceinline__ void choose(const Weights& weights, const Body& body) {
    if constexpr (sizeof...(Rest) > 0) {
      if (weights.half_bits != First) return choose<TellsMcg, Rest...>(weights, body);
    }
    if constexpr (TellsMcg && (First == 6 || First == 8)) {
      if (weights.codebook.is_mcg()) return body(Trellis<First, Decoder::mcg>{});
    }
    if constexpr (First % 2 == 0) {
      if (!weights.codebook.mul1) return body(Trellis<First, Decoder::summing>{});
    }
    body(Trellis<First, Decoder::mul1>{});
  }
};

using AllWidths = Widths<8, 6, 12, 4, 10, 7, 5, 3, 2, 14, 16>;

// Calls launch(Widths<...>{}) for a group with the weights' width. The compiler's need for registers grows
// with the decoders in a kernel: with all 19 it spills, and runs one wgmma at a time.
template <class Launcher>
void with_width_group(const Weights& weights, const Launcher& launch) {
  const auto first_of = [&](auto... groups) {
    return ((groups.has(weights) && (launch(groups), true)) || ...);
  };
  first_of(Widths<8, 6>{}, Widths<12, 4, 3>{}, Widths<10, 2, 7>{}, Widths<16, 14, 5>{});
}

}  // namespace samebits::exl3
