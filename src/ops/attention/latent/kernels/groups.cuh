// A latent row in any format, 16 values at a time.
#pragma once

#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/latent/op.hpp"

namespace samebits::latent {

// A group of NVFP4 has only eight magnitudes. Each is narrowed once, and byte permutations look them up.
template <class Half>
class Nvfp4Table {
 public:
  __device__ __forceinline__ Nvfp4Table(std::uint32_t group_scale, float token_scale) {
    const float step =
        widen(F16{static_cast<std::uint16_t>(ptx::widen_e4m3_quickly(group_scale).low)}) * token_scale;
    const std::uint32_t pairs[] = {
        narrow_pair<Half>(0 * step, 0.5F * step), narrow_pair<Half>(step, 1.5F * step),
        narrow_pair<Half>(2 * step, 3 * step), narrow_pair<Half>(4 * step, 6 * step)};
    low_bytes_ = {__byte_perm(pairs[0], pairs[1], 0x6420), __byte_perm(pairs[2], pairs[3], 0x6420)};
    high_bytes_ = {__byte_perm(pairs[0], pairs[1], 0x7531), __byte_perm(pairs[2], pairs[3], 0x7531)};
  }

  [[nodiscard]] __device__ __forceinline__ uint4 operator()(std::uint32_t codes) const {
    const auto four = [&](std::uint32_t magnitudes, std::uint32_t signs) {
      const std::uint32_t low = select_bytes(low_bytes_, magnitudes);
      const std::uint32_t high = select_bytes(high_bytes_, magnitudes) ^ (signs & 0x80808080);
      return uint2{__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
    };
    const std::uint32_t magnitudes = codes & 0x77777777;
    const uint2 first = four(magnitudes, __byte_perm(codes << 4, codes, 0x5140));
    const uint2 second = four(magnitudes >> 16, __byte_perm(codes << 4, codes, 0x7362));
    return {first.x, first.y, second.x, second.y};
  }

 private:
  // __byte_perm would mask the selector again.
  static __device__ __forceinline__ std::uint32_t select_bytes(uint2 bytes, std::uint32_t nibbles) {
    std::uint32_t chosen;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(bytes.x), "r"(bytes.y), "r"(nibbles));
    return chosen;
  }

  uint2 low_bytes_;
  uint2 high_bytes_;
};

// For attention/kernels/row_columns.cuh. A quantized group has its codes in `low`, and its scales in `high`.
template <RowFormat Format>
class Groups {
 public:
  using Group = attention::Group;

  __device__ Groups(const Call& call, const Call::List& list) : call_(call), list_(list) {}

  [[nodiscard]] __device__ __forceinline__ const std::byte* find(int /*kv_head*/, int place) const {
    const int slot = call_.slot_at(list_, place);
    return slot >= 0 ? call_.cache.at(slot) : attention::hole();
  }

  [[nodiscard]] __device__ __forceinline__ Group load(const std::byte* row, int /*place*/, int group) const {
    __builtin_assume(__isGlobal(row));
    if (Format == RowFormat::plain) return reinterpret_cast<const Group*>(row)[group];
    if (Format == RowFormat::fp8) {
      const auto& stored = *reinterpret_cast<const Fp8Row*>(row);
      return {
          reinterpret_cast<const uint4*>(stored.codes)[group],
          {bits_of(stored.scales[static_cast<unsigned>(group) / (Fp8Row::kGroup / attention::kGroupSize)])}};
    }
    const auto& stored = *reinterpret_cast<const Nvfp4Row*>(row);
    const uint2 codes = reinterpret_cast<const uint2*>(stored.codes)[group];
    return {{codes.x, codes.y}, {bits_of(stored.token_scale), stored.scales[group].bits}};
  }

  [[nodiscard]] __device__ __forceinline__ uint4 load_tail(const std::byte* row, int chunk) const {
    return reinterpret_cast<const uint4*>(call_.has_rotary() ? row + rotary_offset(Format)
                                                             : attention::hole())[chunk];
  }

  template <class Half>
  [[nodiscard]] __device__ __forceinline__ Group widen(const Group& stored, int /*place*/) const {
    if (Format == RowFormat::plain) return stored;
    if (Format == RowFormat::fp8) return attention::widen_fp8_group<Half>(stored);
    const Nvfp4Table<Half> table(stored.high.y, float_from_bits(stored.high.x));
    return {table(stored.low.x), table(stored.low.y)};
  }

 private:
  const Call& call_;
  Call::List list_;
};

}  // namespace samebits::latent
