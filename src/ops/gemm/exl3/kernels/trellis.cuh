// Decoding a trellis in registers, for every EXL3 product. A warp takes a k-block of one tile column at a
// time. Lane 4g + t decodes the run of 32 weights that makes columns g and g + 8 of the k-block's tile t,
// which are its operands for all four steps.
//
//   load()        open()                     state()                  fragment()
//   the run  -->  the stream, with the  -->  16 bits for each    -->  f16 weights by the codebook,
//                 16 bits before the run     weight, overlapping      as the operand of one step
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "ops/gemm/exl3/kernels/problem.hpp"
#include "ptx/mma.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/registers.cuh"
#include "ptx/target.cuh"
#include "ptx/tma.cuh"

namespace samebits::exl3 {

// `summing` serves 3inst and mcg, with a Codebook's constants in registers. `mcg` has them in its
// instructions, which then read fewer registers and issue sooner.
enum class Decoder { mul1, summing, mcg };

// The f16 constants of the codebooks, as bits. A word holds two weights, so most are used in both halves.
inline constexpr std::uint32_t kBothHalves = 0x10001;
inline constexpr std::uint32_t kF16One = 0x3C00;
// From 1024 on, f16 counts in ones: adding a byte sum q to these bits gives 1024 + q with no conversion.
inline constexpr std::uint32_t kF16Of1024 = 0x6400;
// mul1's weight is fma(1024 + q, scale, offset), which centres q and gives it a deviation near one.
inline constexpr std::uint32_t kMul1Scale = 0x1EEE;   // 1774 / 2^18
inline constexpr std::uint32_t kMul1Offset = 0xC931;  // -1329 / 2^7
// 3inst and mcg keep a half's sign, fraction and two low exponent bits, and then flip these bits. That leaves
// an exponent from -3 to 0, so every half is finite.
inline constexpr std::uint32_t kKeptBits = 0x8FFF;
inline constexpr std::uint32_t kFlippedBits = 0x3B60;

// From two 16-bit states to their weights, packed in a word.
__device__ __forceinline__ std::uint32_t mul1_pair(std::uint32_t low, std::uint32_t high,
                                                   bool by_differences) {
  const auto byte_sum = [](std::uint32_t state) {
    return __dp4a(state * kMul1Multiplier, 0x01010101U, kF16Of1024);
  };
  std::uint32_t other = 0;
  if (by_differences && SAMEBITS_HOPPER_CODE != 0) {  // sm_120 takes five instructions over this one.
    asm("vabsdiff4.u32.u32.u32.add %0, %1, %2, %3;"
        : "=r"(other)
        : "r"(high * kMul1Multiplier), "r"(0), "r"(kF16Of1024));
  } else {
    other = byte_sum(high);
  }
  std::uint32_t pair = __byte_perm(byte_sum(low), other, 0x5410);
  asm("fma.rn.f16x2 %0, %0, %1, %2;"
      : "+r"(pair)
      : "r"(kMul1Scale * kBothHalves), "r"(kMul1Offset * kBothHalves));
  return pair;
}

// In both halves. An addition can take either half of an operand twice, so this is one instruction.
__device__ __forceinline__ std::uint32_t sum_of_halves(std::uint32_t word) {
  std::uint32_t sum;
  asm("{ .reg .b16 low, high; .reg .b32 lows, highs; mov.b32 {low, high}, %1; mov.b32 lows, {low, low}; "
      "mov.b32 highs, {high, high}; add.rn.f16x2 %0, lows, highs; }"
      : "=r"(sum)
      : "r"(word));
  return sum;
}

__device__ __forceinline__ std::uint32_t halves_to_sum(std::uint32_t state, const Codebook& codebook) {
  std::uint32_t halves;  // (x & kept) ^ flipped, which the compiler would split in two.
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;"
      : "=r"(halves)
      : "r"(state * codebook.multiplier + codebook.addend), "n"(kKeptBits * kBothHalves),
        "n"(kFlippedBits * kBothHalves));
  return halves;
}

// Adding each weight's halves in place trades a permute for an addition.
__device__ __forceinline__ std::uint32_t sum_pair(std::uint32_t low, std::uint32_t high,
                                                  const Codebook& codebook, bool in_place = false) {
  const std::uint32_t a = halves_to_sum(low, codebook);
  const std::uint32_t b = halves_to_sum(high, codebook);
  if (in_place) return __byte_perm(sum_of_halves(a), sum_of_halves(b), 0x5410);
  std::uint32_t pair;
  asm("add.rn.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(__byte_perm(a, b, 0x5410)), "r"(__byte_perm(a, b, 0x7632)));
  return pair;
}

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

// A decoder whose last step runs on Hopper's tensor cores, which idle where rows are few. One mma by a matrix
// that selects does the arithmetic of four weights and packs them, in place of four to six instructions. Its
// sums are exact until they round to f16, so the bits are the codebook's. Beside wgmma it is slower. For the
// whole warp.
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
  // Read as f16, twice a byte sum q is q * 2^-23. The factor undoes that in its exponent, and the addend
  // takes in the 1024 that the codebook adds to q. The other codebooks only add an operand's halves.
  static constexpr std::uint32_t kMul1Factor = kMul1Scale + (23 << 10);
  static constexpr std::uint32_t kMul1Addend = 0xC2E8;  // 1024 * scale + offset = -221 / 2^6
  static constexpr std::uint32_t kFactor = kIsMul1 ? kMul1Factor : kF16One * kBothHalves;
  static constexpr std::uint32_t kAddend = kIsMul1 ? kMul1Addend * kBothHalves : 0;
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
