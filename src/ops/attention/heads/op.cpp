#include "ops/attention/heads/op.hpp"

#include <array>
#include <cstring>
#include <limits>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/attention/cache_formats.hpp"
#include "ops/rowwise/by_item.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kRotarySize = attention::ShardsRule::kRun;

// 16-bit heads whose size is a positive multiple of `unit`.
Argument check_sized_heads(Checker& check, std::string_view name, const TensorView& view, std::int64_t unit) {
  constexpr std::int64_t kMost = 4096;
  const Argument argument = attention::check_heads(check, name, view, 3).dtype(kHalfTypes);
  check.require(view.shape[0] <= kMaxExtent && view.shape[1] >= 1 && view.shape[1] <= kMost &&
                    view.shape[2] >= unit && view.shape[2] <= kMost && view.shape[2] % unit == 0,
                "{} must have 1 to {} heads of up to as many values, in multiples of {}, but has shape {}",
                name, kMost, unit, to_string(view.shape));
  return argument;
}

void check_written_heads(OverlapChecker& check, std::string_view name, const TensorView& view) {
  attention::check_distinct_heads(check, name, view);
  check.written(name, view);
}

}  // namespace

void attention::check_head_cache(Checker& check, std::string_view name, const TensorView& cache, DType dtype,
                                 std::int64_t heads, std::int64_t size) {
  check_heads(check, name, cache, 4, is_fp8(cache) ? kFp8HeadTailBytes : kChunkBytes)
      .dtype(std::array{dtype, DType::u8});
  const Dims& shape = cache.shape;
  check.tensor(name, cache)
      .shape({shape[0], shape[1], heads, size + (is_fp8(cache) ? kFp8HeadTailBytes : 0)});
  check.require(
      shape[1] >= 1 && shape[1] <= kMaxExtent && shape[0] <= std::numeric_limits<int>::max() / shape[1],
      "{} must have pages that are not empty and fewer than 2^31 slots, not {} pages of {}", name, shape[0],
      shape[1]);
}

template <>
struct OpTraits<RopeTail> {
  static Device check(const RopeTail& op) {
    OverlapChecker check(RopeTail::kName);
    check_sized_heads(check, "x", op.x, kRotarySize);
    check_written_heads(check, "x", op.x);
    attention::check_rotation(check, op.positions, op.table, op.x.shape[0]);
    return check.finish();
  }
  static bool is_empty(const RopeTail& op) { return op.x.shape[0] == 0; }
  static void twin(const RopeTail& op) { apply_by_item(attention::TailRule(op)); }
  static auto kernels() { return attention::tail_variants(); }
};

template <>
struct OpTraits<RopeShards> {
  static Device check(const RopeShards& op) {
    OverlapChecker check(RopeShards::kName);
    check_sized_heads(check, "q", op.q, kRotarySize);
    const std::int64_t rows = op.q.shape[0];
    check_sized_heads(check, "k", op.k, kRotarySize)
        .dtype(op.q.dtype)
        .shape({rows, op.k.shape[1], op.q.shape[2]});
    check_sized_heads(check, "v", op.v, kRotarySize)
        .dtype(op.q.dtype)
        .shape(with_last(op.k.shape, op.v.shape[2]));
    check.require(op.shards >= 1 && op.q.shape[1] % op.shards == 0 && op.k.shape[1] % op.shards == 0,
                  "{} shards do not divide {} and {} heads", op.shards, op.q.shape[1], op.k.shape[1]);
    const std::int64_t columns =
        op.q.shape[1] * op.q.shape[2] + op.k.shape[1] * (op.k.shape[2] + op.v.shape[2]);
    check.read("fused", op.fused).dtype(op.q.dtype).shape({rows, columns}).matrix();
    check_written_heads(check, "q", op.q);
    check_written_heads(check, "k", op.k);
    check_written_heads(check, "v", op.v);
    attention::check_rotation(check, op.positions, op.table, rows);
    return check.finish();
  }
  static bool is_empty(const RopeShards& op) { return op.q.shape[0] == 0; }
  static void twin(const RopeShards& op) { apply_by_item(attention::ShardsRule(op)); }
  static auto kernels() { return attention::shards_variants(); }
};

template <>
struct OpTraits<HeadWrite> {
  static Device check(const HeadWrite& op) {
    OverlapChecker check(HeadWrite::kName);
    check_sized_heads(check, "x", op.x, 8);
    check.read("x", op.x);
    attention::check_indices(check, "slots", op.slots).shape({op.x.shape[0]});
    attention::check_head_cache(check, "cache", op.cache, op.x.dtype, op.x.shape[1], op.x.shape[2]);
    check_written_heads(check, "cache", op.cache);
    return check.finish();
  }
  static bool is_empty(const HeadWrite& op) { return op.x.shape[0] == 0; }
  static void twin(const HeadWrite& op) {
    const attention::HeadWriteCall call(op);
    for (int row = 0; row < op.x.shape[0]; ++row) {
      for (int head = 0; head < op.x.shape[1]; ++head) {
        std::byte* target = call.target(row, head);
        if (target == nullptr) continue;
        if (call.is_fp8) {
          attention::encode_fp8_head(call.x.at(row, head), call.dtype, call.size, target);
        } else {
          std::memcpy(target, call.x.at(row, head), call.size * size_of(call.dtype));
        }
      }
    }
  }
  static auto kernels() { return attention::head_write_variants(); }
};

SAMEBITS_DEFINE_OP(RopeTail);
SAMEBITS_DEFINE_OP(RopeShards);
SAMEBITS_DEFINE_OP(HeadWrite);

}  // namespace samebits
