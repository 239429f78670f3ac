#include "ops/gemm/exl3/trellis.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "ops/gemm/exl3/order.hpp"

namespace samebits::exl3 {
namespace {

static_assert(std::endian::native == std::endian::little, "a record is read as little-endian words");

using Table = std::array<F16, 1 << 16>;

// The sums and the product are exact in f32, so each value is rounded once.
F16 value_of(Exl3Codebook codebook, std::uint32_t state) {
  if (codebook == Exl3Codebook::mul1) {
    const std::uint32_t x = state * kMul1Multiplier;
    const auto byte_sum = static_cast<int>((x & 0xFF) + (x >> 8 & 0xFF) + (x >> 16 & 0xFF) + (x >> 24));
    return narrow<F16>(static_cast<float>((1024 + byte_sum) * 1774 - 2721792) * 0x1p-18F);
  }
  const std::uint32_t x = codebook == Exl3Codebook::mcg ? state * kMcgMultiplier
                                                        : state * kThreeInstMultiplier + kThreeInstAddend;
  const auto [low, high] = std::bit_cast<std::array<F16, 2>>((x & 0x8FFF8FFF) ^ 0x3B603B60);
  return narrow<F16>(widen(low) + widen(high));
}

template <Exl3Codebook Codebook>
const Table& table_of() {
  static const Table table = [] {
    Table values;
    for (std::uint32_t state = 0; state < values.size(); ++state) values[state] = value_of(Codebook, state);
    return values;
  }();
  return table;
}

const Table& table_of(Exl3Codebook codebook) {
  if (codebook == Exl3Codebook::mul1) return table_of<Exl3Codebook::mul1>();
  return codebook == Exl3Codebook::mcg ? table_of<Exl3Codebook::mcg>() : table_of<Exl3Codebook::three_inst>();
}

// A run of 64 weights fills HalfBits words, so unrolling it makes every shift and place a constant.
template <int HalfBits>
void decode_tile(const std::int16_t* record, const Table& table, F16* out, std::int64_t stride) {
  constexpr int kRun = 64;
  constexpr int kRuns = kTileSize * kTileSize / kRun;
  // The stream is a ring: its last word also comes before its first.
  std::array<std::uint32_t, 1 + kRuns * HalfBits> ring;
  std::memcpy(&ring[1], record, sizeof(ring) - sizeof(ring[0]));
  ring[0] = ring.back();

  for (std::int64_t run = 0; run < kRuns; ++run) {
    const std::uint32_t* words = &ring[run * HalfBits];
    F16* columns = out + 2 * run * stride;
#pragma GCC unroll 64
    for (int t = 0; t < kRun; ++t) {
      const int last_bit = (t + 1) * HalfBits / 2 - 1;
      const std::uint64_t window = std::uint64_t{words[last_bit / 32]} << 32 | words[last_bit / 32 + 1];
      const int row = t / 8 % 4 * 2 + t % 2 + t / 2 % 2 * 8;
      const int column = t / 32 + t / 4 % 2 * 8;
      columns[column * stride + place_in_k_block(row)] = table[window >> (31 - last_bit % 32) & 0xFFFF];
    }
  }
}

using TileDecoder = void (*)(const std::int16_t*, const Table&, F16*, std::int64_t);

template <int HalfBits>
constexpr TileDecoder decoder_if_valid() {
  if constexpr (is_valid_record(std::int64_t{HalfBits} * 8, Exl3Codebook::mul1)) return decode_tile<HalfBits>;
  return nullptr;
}

// By the width in half bits.
constexpr auto kTileDecoders = []<int... HalfBits>(std::integer_sequence<int, HalfBits...>) {
  return std::array{decoder_if_valid<HalfBits>()...};
}
(std::make_integer_sequence<int, 17>());

}  // namespace

F16 decode_state(Exl3Codebook codebook, std::uint16_t state) { return table_of(codebook)[state]; }

void decode_k_block(const TensorView& trellis, Exl3Codebook codebook, std::int64_t first_k,
                    std::int64_t first_n, F16* out, std::int64_t stride) {
  const Table& table = table_of(codebook);
  const TileDecoder decode = kTileDecoders[trellis.shape[2] / 8];
  const std::int16_t* column = trellis.as<std::int16_t>() + first_n / kTileSize * trellis.shape[2];
  // A row's place is that of its tile's first row, plus its own in the first tile.
  for (int k = 0; k < kKBlockSize; k += kTileSize) {
    decode(column + (first_k + k) / kTileSize * trellis.strides[0], table, out + place_in_k_block(k), stride);
  }
}

}  // namespace samebits::exl3
