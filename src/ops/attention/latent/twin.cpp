#include <algorithm>
#include <array>
#include <cstring>

#include "core/parallel.hpp"
#include "ops/attention/latent/op.hpp"
#include "ops/attention/row_twin.hpp"
#include "ops/rowwise/norm/order.hpp"

namespace samebits::latent {
namespace {

using attention::kNvfp4Group;
using PlainRow = std::array<std::uint16_t, kLatentRowSize>;

void encode_nvfp4(const PlainRow& values, DType dtype, Nvfp4Row& row) {
  const auto largest_of = [&](int first, int count) {
    std::uint32_t largest = 0;
    for (int i = first; i < first + count; ++i)
      largest = std::max(largest, magnitude_bits(load_float(values.data(), dtype, i)));
    return largest;
  };
  std::memset(static_cast<void*>(&row), 0, offsetof(Nvfp4Row, rotary));
  row.token_scale = attention::nvfp4_token_scale(largest_of(0, kLatentSize));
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
const std::byte* decoded(const Call& call, const std::byte* stored, attention::KeyRoom& room) {
  const RowFormat format = call.format;
  const DType dtype = call.queries.dtype;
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
      store_float(room.data(), dtype, i, widen_e2m1(row.codes[i / 2] >> i % 2 * 4) * step);
    }
  }
  if (call.has_rotary())
    std::memcpy(&room[kLatentSize], stored + rotary_offset(format), sizeof(Fp8Row::rotary));
  return reinterpret_cast<const std::byte*>(room.data());
}

void write_row(const WriteCall& call, std::int64_t row) {
  for (int head = 0; head < call.heads; ++head)
    call.rotation.turn(row, call.q.row(row, head), call.q_out.row(row, head));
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
  if (call.has_rotary()) call.rotation.turn(row, values + kLatentSize, stored + rotary_offset(call.format));
}

}  // namespace

void write_twin(const WriteCall& call) {
  parallel_for(call.latent.rows, rows_per_piece(kLatentRowSize), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) write_row(call, row);
  });
}

void attention_twin(const Call& call) {
  const auto find = [&](const Call::List& list, int /*kv_head*/, int place, attention::KeyRoom& room) {
    const int slot = call.slot_at(list, place);
    const std::byte* row = slot < 0 ? nullptr : decoded(call, call.cache.at(slot), room);
    return attention::KeyAndValue{row, row};
  };
  attention::attend_by_rows(call, attention::kOrderSince, find);
}

}  // namespace samebits::latent
