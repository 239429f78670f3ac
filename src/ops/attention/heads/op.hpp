// Small steps between a projection and WindowAttention, on heads of any size. Positions are as for Rope, with
// a table of 64 columns. Heads start on 16-byte boundaries.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "ops/attention/row_places.hpp"

namespace samebits {

// Rotates the last 64 values of each head in place. Neighbouring columns turn together.
struct RopeTail {
  static constexpr std::string_view kName = "rope_tail";

  TensorView x;  // [rows, heads, size] bf16 or f16, updated
  TensorView positions;
  TensorView table;
  bool backwards = false;
};

// Sorts the output of a projection whose shards each hold their query, key and value heads. It rotates the
// first 64 values of queries and keys, by halves. Sizes are multiples of 64, and the shards divide the heads.
struct RopeShards {
  static constexpr std::string_view kName = "rope_shards";

  TensorView fused;  // [rows, as many columns as q, k and v have] bf16 or f16
  TensorView positions;
  TensorView table;
  TensorView q;  // [rows, heads, key size], written
  TensorView k;  // [rows, kv_heads, key size], written
  TensorView v;  // [rows, kv_heads, value size], written
  std::int64_t shards = 1;
};

// CacheWrite for one cache, whose heads are any multiple of 8 values and whose pages have any size.
struct HeadWrite {
  static constexpr std::string_view kName = "head_write";

  TensorView x;      // [rows, heads, size] bf16 or f16
  TensorView slots;  // [rows] i32
  TensorView cache;  // [pages, page_size, heads, size], or in FP8 u8 with size + 8; written
};

namespace attention {

struct TailRule {
  explicit TailRule(const RopeTail& op)
      : tails(op.x.slice(2, op.x.shape[2] - 2 * RowRotation::kPairs, 2 * RowRotation::kPairs)),
        rotation{as_matrix(op.table), op.positions.as<int>(), op.x.dtype, true, op.backwards},
        rows(op.x.shape[0]),
        items(static_cast<int>(op.x.shape[1]) * RowRotation::kPairs) {}

  SAMEBITS_HD void operator()(int row, int item) const {
    std::byte* tail = tails.at(row, item / RowRotation::kPairs);
    rotation.turn_pair(row, item % RowRotation::kPairs, tail, tail);
  }

  Heads tails;
  RowRotation rotation;
  std::int64_t rows;
  int items;
};

// An item is two columns, 32 apart, of a run of 64.
struct ShardsRule {
  static constexpr int kRun = 2 * RowRotation::kPairs;

  // Of q, k or v.
  struct Part {
    Part(const TensorView& view, std::int64_t shards)
        : heads(view),
          runs_in_head(Divisor::of(static_cast<int>(view.shape[2] / kRun))),
          runs_in_shard(static_cast<int>(view.shape[1] / shards) * runs_in_head.value) {}

    Heads heads;
    Divisor runs_in_head;
    int runs_in_shard;
  };

  explicit ShardsRule(const RopeShards& op)
      : fused(as_matrix(op.fused)),
        q(op.q, op.shards),
        k(op.k, op.shards),
        v(op.v, op.shards),
        runs_in_shard(Divisor::of(q.runs_in_shard + k.runs_in_shard + v.runs_in_shard)),
        rotation{as_matrix(op.table), op.positions.as<int>(), op.fused.dtype, false},
        rows(fused.rows),
        items(static_cast<int>(fused.columns / 2)) {}

  SAMEBITS_HD void operator()(int row, int item) const {
    const int run = item / RowRotation::kPairs;
    const int pair = item % RowRotation::kPairs;
    const auto move = [&](const Part& part, int inside, bool has_rope) {
      const int sorted = runs_in_shard.divide(run) * part.runs_in_shard + inside;
      const int in_head = part.runs_in_head.remainder(sorted);
      const std::uint16_t* source = fused.row<const std::uint16_t>(row) + run * kRun;
      auto* target = reinterpret_cast<std::uint16_t*>(part.heads.at(row, part.runs_in_head.divide(sorted))) +
                     in_head * kRun;
      if (has_rope && in_head == 0) return rotation.turn_pair(row, pair, source, target);
      target[pair] = source[pair];
      target[RowRotation::kPairs + pair] = source[RowRotation::kPairs + pair];
    };
    const int of_q = runs_in_shard.remainder(run);
    const int of_k = of_q - q.runs_in_shard;
    if (of_k < 0) return move(q, of_q, true);
    of_k < k.runs_in_shard ? move(k, of_k, true) : move(v, of_k - k.runs_in_shard, false);
  }

  Matrix fused;
  Part q;
  Part k;
  Part v;
  Divisor runs_in_shard;
  RowRotation rotation;
  std::int64_t rows;
  int items;
};

struct HeadWriteCall {
  explicit HeadWriteCall(const HeadWrite& op)
      : x(op.x),
        cache(op.cache),
        slots(op.slots.as<int>()),
        page_size(Divisor::of(static_cast<int>(op.cache.shape[1]))),
        slot_count(static_cast<int>(op.cache.shape[0] * op.cache.shape[1])),
        size(static_cast<int>(op.x.shape[2])),
        dtype(op.x.dtype),
        is_fp8(attention::is_fp8(op.cache)) {}

  // Null for padding.
  [[nodiscard]] SAMEBITS_HD std::byte* target(int row, int head) const {
    const int slot = slots[row];
    return slot >= 0 && slot < slot_count ? cache.at(page_size.divide(slot), page_size.remainder(slot), head)
                                          : nullptr;
  }

  Heads x;
  Pages cache;
  const int* slots;
  Divisor page_size;
  int slot_count;
  int size;
  DType dtype;
  bool is_fp8;
};

// A cache of `heads` heads, each `size` values of `dtype` or their FP8 form.
void check_head_cache(Checker& check, std::string_view name, const TensorView& cache, DType dtype,
                      std::int64_t heads, std::int64_t size);

std::span<const Variant<RopeTail>> tail_variants();
std::span<const Variant<RopeShards>> shards_variants();
std::span<const Variant<HeadWrite>> head_write_variants();

}  // namespace attention
}  // namespace samebits
