#include "families/attention/cache_write.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "families/attention/fp8_cache.hpp"
#include "families/attention/token_rows.hpp"
#include "families/families.hpp"
#include "samebits/attention.hpp"

namespace samebits::contract {
namespace {

constexpr int kPageSize = 16;

// As in decoding, each row has its own page. Some rows are padding, or name a slot past the cache.
std::vector<std::int32_t> slots_of(int draw, Window window) {
  std::vector<std::int32_t> slots;
  for (std::int64_t page = 0; page < window.count; ++page) {
    const std::int64_t row = window.first + page + draw;
    slots.push_back(row % 5 == 2 ? -1
                                 : (row % 7 == 4 ? window.count : page) * kPageSize + row * 5 % kPageSize);
  }
  return slots;
}

}  // namespace

std::vector<Operand> with_cache(std::vector<Operand> operands, const Dims& shape, DType dtype) {
  const Dims cache{shape[0], kPageSize, shape[1], shape[2]};
  operands.push_back(description("slots", shape[0], slots_of));
  operands.push_back(state("k_cache", dtype, cache).by_row());
  operands.push_back(state("v_cache", dtype, cache).by_row().spaced(64));
  return operands;
}

Expectation cached(const Expectation& rows, const Views& views) {
  return after_writing({rows.operand + "_cache", values_of(views[rows.operand + "_cache"])}, rows, views);
}

namespace {

Case case_of(std::int64_t rows, std::int64_t heads, std::int64_t head_size, DType dtype) {
  const Dims shape{rows, heads, head_size};
  return {.name = fmt::format("m{}_h{}_d{}", rows, heads, head_size),
          .operands = with_cache({input("k", dtype, shape).with({{1, kNan}}).by_row().spaced(8),
                                  input("v", dtype, shape).by_row()},
                                 shape, dtype),
          .bind =
              [](const Views& v) {
                return CacheWrite{v["k"], v["v"], v["slots"], v["k_cache"], v["v_cache"]};
              },
          .reference =
              [](const Views& v) {
                return std::vector{cached({"k", values_of(v["k"])}, v), cached({"v", values_of(v["v"])}, v)};
              },
          .small = rows < 10};
}

void store_padding_in_slot_zero(CacheWrite op, Session& session) {
  session.run(op);
  const TensorView zero = session.scratch(DType::i32, {1});
  fill_bytes(zero, 0, session.stream());
  session.run(CacheWrite{op.k.slice(0, 2, 1), op.v.slice(0, 2, 1), zero, op.k_cache, op.v_cache});
}

}  // namespace

Spec cache_write_spec() {
  Spec spec{
      CacheWrite::kName,
      {case_of(7, 3, 64, DType::bf16), case_of(5, 9, 256, DType::f16), case_of(70, 8, 128, DType::bf16)},
      {{"a padding row stored in slot 0", Gate::bits, "m7_h3_d64", store_padding_in_slot_zero}}};
  add_fp8_cache_cases(spec, {"m7_h3_d64", "m5_h9_d256", "m70_h8_d128"});
  return spec;
}

}  // namespace samebits::contract
