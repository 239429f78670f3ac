#include <algorithm>
#include <array>
#include <bitset>
#include <cstring>

#include "core/parallel.hpp"
#include "ops/attention/latent/op.hpp"
#include "ops/attention/tile_twin.hpp"
#include "ops/rowwise/norm/order.hpp"

namespace samebits::latent {
namespace {

using attention::kNvfp4Group;
using attention::kTileKeys;
using attention::QuerySums;
using PlainRow = std::array<std::uint16_t, kLatentRowSize>;

void encode_nvfp4(const PlainRow& values, DType dtype, Nvfp4Row& row) {
  const auto largest_of = [&](int first, int count) {
    std::uint32_t largest = 0;
    for (int i = first; i < first + count; ++i)
      largest = std::max(largest, magnitude_bits(load_float(values.data(), dtype, i)));
    return largest;
  };
  row = {.token_scale = attention::nvfp4_token_scale(largest_of(0, kLatentSize))};
  for (int first = 0; first < kLatentSize; first += kNvfp4Group) {
    const E4m3 scale = attention::nvfp4_group_scale(largest_of(first, kNvfp4Group), row.token_scale);
    row.scales[first / kNvfp4Group] = scale;
    for (int i = first; i < first + kNvfp4Group; ++i)
      row.codes[i / 2] |=
          attention::nvfp4_code(load_float(values.data(), dtype, i), widen(scale) * row.token_scale)
          << i % 2 * 4;
  }
}

// All but the rotary values.
void encode(const PlainRow& values, DType dtype, RowFormat format, std::byte* stored) {
  if (format == RowFormat::nvfp4) return encode_nvfp4(values, dtype, *reinterpret_cast<Nvfp4Row*>(stored));
  if (format == RowFormat::plain) {
    std::memcpy(stored, values.data(), rotary_offset(format));
    return;
  }
  auto& row = *reinterpret_cast<Fp8Row*>(stored);
  for (int first = 0; first < kLatentSize; first += Fp8Row::kGroup)
    attention::encode_fp8(&values[first], dtype, Fp8Row::kGroup, &row.codes[first],
                          row.scales[first / Fp8Row::kGroup]);
}

// Returns the row in 16 bits, which lies in `room` if it had to be widened.
const std::byte* decoded(const std::byte* stored, RowFormat format, DType dtype, PlainRow& room) {
  if (format == RowFormat::plain) return stored;
  if (format == RowFormat::fp8) {
    const auto& row = *reinterpret_cast<const Fp8Row*>(stored);
    for (int first = 0; first < kLatentSize; first += Fp8Row::kGroup)
      attention::decode_fp8(&row.codes[first], row.scales[first / Fp8Row::kGroup], Fp8Row::kGroup,
                            &room[first], dtype);
  } else {
    const auto& row = *reinterpret_cast<const Nvfp4Row*>(stored);
    for (int i = 0; i < kLatentSize; ++i) {
      const float step = widen(row.scales[i / kNvfp4Group]) * row.token_scale;
      store_float(room.data(), dtype, i, attention::widen_e2m1(row.codes[i / 2] >> i % 2 * 4) * step);
    }
  }
  std::memcpy(&room[kLatentSize], stored + rotary_offset(format), sizeof(Fp8Row::rotary));
  return reinterpret_cast<const std::byte*>(room.data());
}

void write_row(const WriteCall& call, std::int64_t row) {
  for (int head = 0; head < call.heads; ++head)
    call.rotation.turn(row, call.q.at(row, head), call.q_out.at(row, head));
  if (!call.cache.has_slot(call.slots[row])) return;

  const DType dtype = call.latent.dtype;
  const auto* values = call.latent.row<const std::uint16_t>(row);
  const float inverse = inverse_rms(sum_of_squares(values, dtype, kLatentSize), kLatentSize, call.epsilon);
  PlainRow normed{};
  for (int i = 0; i < kLatentSize; ++i) {
    store_float(normed.data(), dtype, i,
                normalized(load_float(values, dtype, i), inverse,
                           load_float(call.weight.data, call.weight.dtype, i)));
  }
  std::byte* stored = call.cache.at(call.slots[row]);
  encode(normed, dtype, call.format, stored);
  call.rotation.turn(row, values + kLatentSize, stored + rotary_offset(call.format));
}

// Some of one row's heads.
template <class Half>
class HeadsTwin {
 public:
  HeadsTwin(const Call& call, DType dtype, int row, int first_head, int heads)
      : call_(call),
        dtype_(dtype),
        row_(row),
        first_head_(first_head),
        heads_(heads),
        list_(call.list_of(row)),
        tile_(heads, {kLatentRowSize, kLatentSize}, call.scale, attention::kOrderSince) {
    for (int head = 0; head < heads; ++head) tile_.set_query(head, call.q.at(row, first_head + head));
  }

  void attend() {
    QuerySums part;
    QuerySums total;
    total.clear(heads_, kLatentSize);
    bool has_keys = false;
    for (int segment = 0; segment_start(segment) < list_.length; ++segment) {
      part.clear(heads_, kLatentSize);
      const int end = std::min(list_.length, segment_start(segment + 1));
      for (int start = segment_start(segment); start < end; start += kTileKeys)
        has_keys |= add_tile(start, part);
      for (int head = 0; head < heads_; ++head)
        total.merge_in(head, part.level[head], part.weight[head], part.values_of(head));
    }

    for (int head = 0; head < heads_; ++head) {
      const float factor = output_factor(list_.length, has_keys, total.level[head], total.weight[head]);
      std::byte* out = call_.out.at(row_, first_head_ + head);
      for (int i = 0; i < kLatentSize; ++i)
        store_float(out, call_.out_dtype, i, attention::normalise(total.values_of(head)[i], factor));
    }
  }

 private:
  // Returns whether it has a key.
  bool add_tile(int start, QuerySums& sums) {
    const int keys = std::min(kTileKeys, list_.length - start);
    std::bitset<kTileKeys> present;
    PlainRow room;
    for (int key = 0; key < keys; ++key) {
      const int slot = call_.slot_at(list_, start + key);
      if (slot < 0) continue;
      present[key] = true;
      const std::byte* values = decoded(call_.cache.at(slot), call_.format, dtype_, room);
      tile_.set_key(key, values, values);
    }
    if (present.none()) return false;
    tile_.score(keys);
    for (int key = 0; key < keys; ++key) {
      if (!present[key]) tile_.hide(key);
    }
    tile_.add_keys(0, heads_, keys, sums);
    return true;
  }

  const Call& call_;
  DType dtype_;
  int row_;
  int first_head_;
  int heads_;
  List list_;
  attention::TileTwin<Half> tile_;
};

}  // namespace

void write_twin(const LatentCacheWrite& op) {
  const WriteCall call(op);
  parallel_for(call.latent.rows, rows_per_piece(kLatentRowSize), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) write_row(call, row);
  });
}

void attention_twin(const LatentAttention& op) {
  constexpr int kHeadsTogether = 32;  // They share the work of gathering each tile.
  const Call call(op);
  const int bundles = ceil_div(call.heads, kHeadsTogether);
  parallel_for(std::int64_t{call.rows} * bundles, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t item = first; item < end; ++item) {
      const int row = call.rows - 1 - static_cast<int>(item / bundles);  // Later rows take longer.
      const int first_head = static_cast<int>(item % bundles) * kHeadsTogether;
      const int heads = std::min(kHeadsTogether, call.heads - first_head);
      if (op.q.dtype == DType::bf16) {
        HeadsTwin<Bf16>(call, op.q.dtype, row, first_head, heads).attend();
      } else {
        HeadsTwin<F16>(call, op.q.dtype, row, first_head, heads).attend();
      }
    }
  });
}

}  // namespace samebits::latent
