// The steps between a projection and WindowAttention.
#include <fmt/format.h>

#include "families/attention/fp8_cache.hpp"
#include "families/attention/rope.hpp"
#include "families/attention/token_rows.hpp"
#include "families/families.hpp"
#include "ops/attention/heads/op.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr std::int64_t kRows = 9;

Expectation exactly(const char* operand, const TensorView& values) {
  return {operand, values_of(values), std::vector<double>(values.elements())};
}

// Backwards is forwards between two mirrorings.
Case tail_case(std::int64_t heads, std::int64_t size, DType dtype, bool backwards) {
  return {.name = fmt::format("h{}_d{}", heads, size),
          .operands = {rope_positions(kRows, kRowRope), rope_table(kRowRope),
                       state("x", dtype, {kRows, heads, size}).by_row().spaced(8)},
          .bind =
              [=](const Views& v) {
                return RopeTail{v["x"], v["positions"], v["table"], backwards};
              },
          .reference =
              [=](const Views& v) {
                Expectation x = exactly("x", v["x"]);
                const auto mirror = [&] {
                  for (std::size_t i = 1; i < x.exact.size() && backwards; i += 2) x.exact[i] = -x.exact[i];
                };
                mirror();
                rotate_columns(x, size, size - kRowRope.rotary_size, true, v);
                mirror();
                return std::vector{x};
              },
          .small = true};
}

void turn_the_other_way(RopeTail op, Session& session) {
  op.backwards = !op.backwards;
  session.run(op);
}

Case shards_case(std::int64_t heads, std::int64_t kv_heads, std::int64_t shards, DType dtype) {
  const std::array<std::pair<const char*, Dims>, 3> parts{
      {{"q", {kRows, heads, 192}}, {"k", {kRows, kv_heads, 192}}, {"v", {kRows, kv_heads, 128}}}};
  const std::int64_t columns = heads * 192 + kv_heads * (192 + 128);
  Case result{.name = fmt::format("h{}_kv{}_s{}", heads, kv_heads, shards),
              .operands = {rope_positions(kRows, kRowRope), rope_table(kRowRope),
                           input("fused", dtype, {kRows, columns}).by_row().spaced(8)},
              .bind =
                  [=](const Views& v) {
                    return RopeShards{v["fused"], v["positions"], v["table"], v["q"], v["k"], v["v"], shards};
                  },
              .small = true};
  for (const auto& [name, shape] : parts)
    result.operands.push_back(output(name, dtype, shape).by_row().spaced(8));
  result.reference = [=](const Views& v) {
    const TensorView by_shard = v["fused"].reshape({kRows, shards, columns / shards});
    std::vector<Expectation> all;
    std::int64_t first = 0;
    for (const auto& [name, shape] : parts) {
      const std::int64_t count = shape[1] / shards * shape[2];
      all.push_back(exactly(name, by_shard.slice(2, std::exchange(first, first + count), count)));
      if (all.size() < parts.size()) rotate_columns(all.back(), shape[2], 0, false, v);
    }
    return all;
  };
  return result;
}

void ignore_the_shards(RopeShards op, Session& session) {
  op.shards = 1;
  session.run(op);
}

Case write_case(std::int64_t heads, std::int64_t size, DType dtype, bool is_fp8) {
  const Dims pages{kRows, kWrittenPageSize, heads, size + (is_fp8 ? kFp8HeadTailBytes : 0)};
  const Fill zeros = [](const TensorView& cache, const Draw&) { fill_bytes(cache, 0); };
  return {
      .name = fmt::format("h{}_d{}{}", heads, size, is_fp8 ? "_fp8" : ""),
      .operands = {new_rows(kRows).back(),
                   input("x", dtype, {kRows, heads, size})
                       .with({{5, kNan}, {2 * heads * size - 1, 3e4F}})
                       .by_row()
                       .spaced(8),
                   state("cache", is_fp8 ? u8 : dtype, pages, is_fp8 ? zeros : bell()).by_row().spaced(8)},
      .bind =
          [](const Views& v) {
            return HeadWrite{v["x"], v["slots"], v["cache"]};
          },
      .reference =
          [=](const Views& v) {
            Expectation rows = exactly("", v["x"]);
            for (std::size_t first = 0; first < rows.exact.size() && is_fp8; first += size)
              allow_for_fp8(rows, first, size);
            return std::vector{after_writing(
                {.operand = "cache", .exact = values_in_heads(v["cache"]), .read = values_in_heads}, rows,
                v)};
          },
      .small = true};
}

void bake_slots(HeadWrite op, Session& session) {
  op.slots = session.snapshot(op.slots);
  session.run(op);
}

void write_one_head(HeadWrite op, Session& session) {
  session.run(HeadWrite{op.x.slice(1, 0, 1), op.slots, op.cache.slice(2, 0, 1)});
}

}  // namespace

Spec rope_tail_spec() {
  return {.op = RopeTail::kName,
          .cases = {tail_case(9, 512, bf16, false), tail_case(2, 128, f16, true)},
          .faults = {{"turned the other way", Gate::accuracy, "h2_d128", turn_the_other_way}},
          .since = 2};
}

Spec rope_shards_spec() {
  return {.op = RopeShards::kName,
          .cases = {shards_case(6, 4, 2, bf16), shards_case(3, 1, 1, f16)},
          .faults = {{"the shards ignored", Gate::accuracy, "h6_kv4_s2", ignore_the_shards}},
          .since = 2};
}

Spec head_write_spec() {
  return {.op = HeadWrite::kName,
          .cases = {write_case(9, 192, bf16, false), write_case(2, 192, f16, true),
                    write_case(1, 512, bf16, true)},
          .faults = {{"only the first head written", Gate::accuracy, "h2_d192_fp8", write_one_head},
                     {"slots baked into the graph", Gate::graphs, "h9_d192", bake_slots}},
          .since = 2};
}

}  // namespace samebits::contract
