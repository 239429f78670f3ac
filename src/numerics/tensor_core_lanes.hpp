// chains() on vectors of `Lanes` floats, one lane for each row of `b`. Each instruction set compiles this
// header once, in a file of its own, and includes tensor_core_isa.hpp before it turns the set on.
#pragma once

#include "numerics/tensor_core_isa.hpp"

namespace samebits::tensor_core {

template <class T, int Lanes>
class VectorChains {
 public:
  static void run(const Chains<T>& job) {
    Panel panel;
    for (std::int64_t first = 0; first < job.b.count; first += kPanelRows) {
      for (std::int64_t k = 0; k < job.k; k += kSliceLength) {
        const int length = static_cast<int>(std::min<std::int64_t>(kSliceLength, job.k - k));
        const Rows<T> b{job.b.row(first) + k, std::min(kPanelRows, job.b.count - first), job.b.stride};
        decode_panel(b, length, panel);
        for (std::int64_t i = 0; i < job.a.count; ++i) {
          run_slice(job.a.row(i) + k, b, panel, length, job.sums + i * job.sums_stride + first, i == 0);
        }
      }
    }
  }

 private:
  static constexpr Rules kRule = kRules<T>;
  // Elements stay packed in 32-bit words for as long as possible. In every format a step is eight words.
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kElementBits = 8 * sizeof(T);
  static constexpr int kStepWords = kRule.products / kPerWord;
  static constexpr int kSliceWords = 4 * kStepWords;
  static constexpr int kSliceLength = kSliceWords * kPerWord;
  static constexpr int kGroups = kPanelRows / Lanes;

  static constexpr int kBias = 1 - kRule.least_exponent;
  static constexpr int kFields = 2 * (kBias + 1);  // How many values the exponent field has.
  static constexpr int kMantissaBits = kElementBits - 1 - std::countr_zero(unsigned{kFields});
  static constexpr int kMagnitudeMask = (1 << (kElementBits - 1)) - 1;
  static constexpr int kLargestFinite = sizeof(T) == 1 ? 0x7E : ((kFields - 1) << kMantissaBits) - 1;

  // An element's code is 0 for a zero, kFields + its biased exponent, or kNonFinite. The sum of two codes
  // then tells which of the three a product is.
  static constexpr int kNonFinite = 4 * kFields;
  static constexpr int kNonZeroProduct = 2 * kFields;

  // With a step's exponent in this range, f32 holds the scales, the result and every product that counts.
  static constexpr int kLeastFastExponent = -100;
  static constexpr int kGreatestFastExponent = 120;

  using Element = std::conditional_t<sizeof(T) == 1, std::int8_t, std::int16_t>;
  using Floats = Vector<float, 4 * Lanes>;
  using Ints = Vector<std::int32_t, 4 * Lanes>;
  using Words = Vector<std::uint32_t, 4 * Lanes>;
  using Elements = Vector<Element, 4 * Lanes>;
  using Codes = Vector<std::make_unsigned_t<Element>, 4 * Lanes>;

  // A word in each lane.
  struct Decoded {
    Words codes;
    Floats values[kPerWord];
  };
  // A slice of kPanelRows rows of `b`, with lanes across the rows.
  using Group = Decoded[kSliceWords];
  using Panel = Group[kGroups];
  // A slice of one row of `a`, with lanes along the row.
  struct DecodedRow {
    std::uint32_t codes[kSliceWords];
    float values[kPerWord][kSliceWords];
  };

  template <class To, class From>
  static To as(From vector) {
    return reinterpret_cast<To>(vector);
  }
  template <class V>
  static V larger(V x, V y) {
    return x > y ? x : y;
  }
  static Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
  static Words truncated(Floats x) { return as<Words>(__builtin_convertvector(x, Ints)); }
  static Floats two_to(Ints exponent) { return as<Floats>(as<Words>(exponent + 127) << 23); }
  static Words load(const T* elements) {
    Words words;
    std::memcpy(&words, elements, sizeof words);
    return words;
  }

  // The values of infinities and NaNs are arbitrary: their codes send them to the scalar form.
  static Decoded decode(Words words) {
    constexpr Element kOne = 1;
    const Elements magnitude = as<Elements>(words) & Element{kMagnitudeMask};
    const auto field = as<Elements>(as<Codes>(magnitude) >> kMantissaBits);
    const Elements exponent = larger(field, Elements{} + kOne);
    const Elements finite_code = magnitude == 0 ? Elements{} : exponent + Element{kFields};

    Decoded decoded;
    decoded.codes =
        as<Words>(magnitude > Element{kLargestFinite} ? Elements{} + Element{kNonFinite} : finite_code);
    if constexpr (std::is_same_v<T, Bf16>) {
      decoded.values[0] = as<Floats>(words << 16);
      decoded.values[1] = as<Floats>(words & 0xFFFF0000);
    } else {
      // An integer times a power of two, which avoids f32 subnormals: some processors are very slow on them.
      const Elements digits = magnitude - as<Elements>(as<Codes>(exponent - kOne) << kMantissaBits);
      const auto significands = as<Words>(as<Elements>(words) < 0 ? -digits : digits);
      const auto units = as<Words>(as<Codes>(exponent) + (127 - kBias - kMantissaBits));
      for (int j = 0; j < kPerWord; ++j) {
        const Ints significand =
            as<Ints>(significands << (32 - kElementBits * (j + 1))) >> (32 - kElementBits);
        const int shift = 23 - kElementBits * j;
        const Words unit = (shift >= 0 ? units << shift : units >> -shift) & 0x7F800000;
        decoded.values[j] = to_floats(significand) * as<Floats>(unit);
      }
    }
    return decoded;
  }

  // Which lane of the pair (x, y) lane `i` of an exchange takes. Distances 1 and 2 interleave inside runs of
  // four lanes, and greater ones swap whole runs: each is one instruction.
  static constexpr int source_lane(int i, int distance, int half) {
    if (distance < 4) return (i & 1) * Lanes + (i & ~3) + 2 * half + (i & 3) / 2;
    return ((i & distance) != 0 ? Lanes : 0) + (i & ~distance) + half * distance;
  }

  template <int Distance, int Half, int... Lane>
  static Words exchange(Words x, Words y, std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
    return __builtin_shufflevector(x, y, source_lane(Lane, Distance, Half)...);
#else
    return __builtin_shuffle(x, y, Words{source_lane(Lane, Distance, Half)...});
#endif
  }

  template <int Distance = Lanes / 2>
  static void transpose(Words (&square)[Lanes]) {
    constexpr auto kLanes = std::make_integer_sequence<int, Lanes>{};
#pragma GCC unroll 16
    for (int i = 0; i < Lanes; ++i) {
      if ((i & Distance) != 0) continue;
      const Words low = exchange<Distance, 0>(square[i], square[i + Distance], kLanes);
      square[i + Distance] = exchange<Distance, 1>(square[i], square[i + Distance], kLanes);
      square[i] = low;
    }
    if constexpr (Distance > 1) transpose<Distance / 2>(square);
  }

  // Fetches this slice of `count` rows of the next panel, which need not exist. Hardware prefetchers lose
  // track of so many short rows, and a burst for the whole panel stalls, so the calls are spread through the
  // work.
  static void prefetch_rows(Rows<T> b, int first, int count) {
    for (int i = first; i < first + count; ++i) {
      const auto address = reinterpret_cast<std::uintptr_t>(b.data) + (kPanelRows + i) * b.stride * sizeof(T);
      for (const int line : {0, 64}) {
        __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, 2);  // NOLINT(*-no-int-to-ptr)
      }
    }
  }

  static void decode_panel(Rows<T> b, int length, Panel& panel) {
    const int words = ceil_div(length, kRule.products) * kStepWords;
    for (int group = 0; group * Lanes < b.count; ++group) {
      Rows<T> rows{b.row(group * Lanes), std::min<std::int64_t>(Lanes, b.count - group * Lanes), b.stride};
      T padded[Lanes][kSliceLength];
      if (length < kSliceLength || rows.count < Lanes) {
        std::memset(padded, 0, sizeof padded);
        for (int i = 0; i < rows.count; ++i) std::memcpy(padded[i], rows.row(i), length * sizeof(T));
        rows = {padded[0], Lanes, kSliceLength};
      }
      for (int word = 0; word < words; word += Lanes) {
        Words square[Lanes];
#pragma GCC unroll 16
        for (int i = 0; i < Lanes; ++i) square[i] = load(rows.row(i) + word * kPerWord);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < Lanes; ++i) panel[group][word + i] = decode(square[i]);
      }
    }
  }

  static void decode_row(const T* a, int length, DecodedRow& row) {
    T padded[kSliceLength];
    if (length < kSliceLength) {
      std::memset(padded, 0, sizeof padded);
      std::memcpy(padded, a, length * sizeof(T));
      a = padded;
    }
    for (int word = 0; word < kSliceWords; word += Lanes) {
      const Decoded decoded = decode(load(a + word * kPerWord));
      std::memcpy(&row.codes[word], &decoded.codes, sizeof(Words));
      for (int j = 0; j < kPerWord; ++j)
        std::memcpy(&row.values[j][word], &decoded.values[j], sizeof(Floats));
    }
  }

  static Ints largest_product_code(const std::uint32_t* a_codes, const Decoded* b) {
    Codes largest{};
    for (int i = 0; i < kStepWords; ++i) {
      largest = larger(largest, as<Codes>(Words{} + a_codes[i]) + as<Codes>(b[i].codes));
    }
    for (int bits = 16; bits >= kElementBits; bits /= 2) {
      largest = larger(largest, as<Codes>(as<Words>(largest) >> bits));
    }
    return as<Ints>(largest) & ((1 << kElementBits) - 1);
  }

  // `sum` truncated to the result's fraction bits.
  static Floats kept_bits(Words sum, Ints& unsure) {
    const Floats nearest = to_floats(as<Ints>(sum));
    if constexpr (kRule.result_bits < 23) {
      return as<Floats>(as<Words>(nearest) & (~0U << (23 - kRule.result_bits)));  // The conversion was exact.
    } else {
      // A sum is below 2^31 + 2^26, so one that wrapped round still lies within 2^26 of an end of the range.
      unsure |= as<Floats>(as<Words>(nearest) & 0x7FFFFFFF) >= 0x1.Fp30F;
      const Ints sign = as<Ints>(sum) >> 31;
      const Ints rounded_away = (as<Ints>(truncated(nearest) - sum) ^ sign) > sign;
      return as<Floats>(as<Words>(nearest) + as<Words>(rounded_away));
    }
  }

  // The exponent that the terms of a step are aligned to.
  static Ints step_exponent(Floats c, Ints code, Ints& unsure) {
    const Ints c_magnitude = as<Ints>(c) & 0x7FFFFFFF;
    // Where every term is zero, any exponent serves.
    const Ints c_exponent = (c_magnitude >> 23) - 127;
    const Ints product_exponent = code - (kNonZeroProduct + 2 * kBias);
    const Ints without_products = c_magnitude == 0 ? Ints{} : c_exponent;
    const Ints exponent = code >= kNonZeroProduct ? larger(product_exponent, c_exponent) : without_products;
    unsure |= (kNonFinite - 1 - code) | (exponent - kLeastFastExponent) | (kGreatestFastExponent - exponent);
    return exponent;
  }

  // step() on the words from `word` on. Makes `unsure` negative in the lanes for which the result may be
  // wrong. The groups are innermost since their chains are independent, so their latencies overlap.
  template <int Groups>
  static void vector_step(Floats* c, const DecodedRow& a, const Group* b, int word, Ints* unsure) {
    Ints exponents[Groups];
    Floats scales[Groups];
    Words sums[Groups];
#pragma GCC unroll 8
    for (int g = 0; g < Groups; ++g) {
      exponents[g] = step_exponent(c[g], largest_product_code(&a.codes[word], &b[g][word]), unsure[g]);
      scales[g] = two_to(kRule.aligned_bits - exponents[g]);
      sums[g] = truncated(c[g] * scales[g]);
    }
#pragma GCC unroll 1
    for (int i = 0; i < kStepWords; ++i) {
      for (int j = 0; j < kPerWord; ++j) {
#pragma GCC unroll 8
        for (int g = 0; g < Groups; ++g)
          sums[g] += truncated(b[g][word + i].values[j] * a.values[j][word + i] * scales[g]);
      }
    }
#pragma GCC unroll 8
    for (int g = 0; g < Groups; ++g)
      c[g] = kept_bits(sums[g], unsure[g]) * two_to(exponents[g] - kRule.aligned_bits);
  }

  static bool any_negative(Ints x) {
    std::uint64_t pairs[Lanes / 2];
    std::memcpy(pairs, &x, sizeof x);
    std::uint64_t all = 0;
    for (const std::uint64_t pair : pairs) all |= pair;
    return (all & 0x8000000080000000) != 0;
  }

  // Copies the sums of `count` rows of a panel. A length known at compile time is much the faster.
  static void copy_sums(void* target, const void* source, std::int64_t count) {
    if (count == kPanelRows) {
      std::memcpy(target, source, kPanelRows * sizeof(float));
    } else {
      std::memcpy(target, source, count * sizeof(float));
    }
  }

  static void run_slice(const T* a, Rows<T> b, const Panel& panel, int length, float* sums, bool prefetch) {
    DecodedRow row;
    decode_row(a, length, row);
    Floats c[kGroups] = {};
    Ints unsure[kGroups] = {};
    copy_sums(c, sums, b.count);
    for (int word = 0; word * kPerWord < length; word += kStepWords) {
      if (prefetch) prefetch_rows(b, word / kStepWords * (kPanelRows / 4), kPanelRows / 4);
      if (b.count == kPanelRows) {
        vector_step<kGroups>(c, row, panel, word, unsure);
        continue;
      }
      for (int group = 0; group * Lanes < b.count; ++group)
        vector_step<1>(c + group, row, panel + group, word, unsure + group);
    }
    Ints any{};
    for (const Ints& lanes : unsure) any |= lanes;
    if (any_negative(any)) [[unlikely]] {
      for (int j = 0; j < b.count; ++j) {
        if (unsure[j / Lanes][j % Lanes] < 0)
          c[j / Lanes][j % Lanes] = scalar_chain(sums[j], a, b.row(j), length);
      }
    }
    copy_sums(sums, c, b.count);
  }
};

}  // namespace samebits::tensor_core
