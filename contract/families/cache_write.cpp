#include <fmt/core.h>

#include <algorithm>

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

Expectation expectation(const Views& views, const std::string& name) {
  Expectation cache{name + "_cache", values_of(views[name + "_cache"])};
  const std::vector<double> rows = values_of(views[name]);
  const std::int64_t width = views[name].strides[0];
  for (std::int64_t row = 0; row < views[name].shape[0]; ++row) {
    const std::int64_t slot = views["slots"].as<std::int32_t>()[row];
    if (slot >= 0 && slot * width < std::ssize(cache.exact))
      std::copy_n(&rows[row * width], width, &cache.exact[slot * width]);
  }
  return cache;
}

Case case_of(std::int64_t rows, std::int64_t heads, std::int64_t head_size, DType dtype) {
  const Dims shape{rows, heads, head_size};
  const Dims cache{rows, kPageSize, heads, head_size};
  return {.name = fmt::format("m{}_h{}_d{}", rows, heads, head_size),
          .operands = {input("k", dtype, shape).with({{1, kNan}}).by_row().spaced(8),
                       input("v", dtype, shape).by_row(), description("slots", rows, slots_of),
                       state("k_cache", dtype, cache).by_row(),
                       state("v_cache", dtype, cache).by_row().spaced(64)},
          .bind =
              [](const Views& v) {
                return CacheWrite{v["k"], v["v"], v["slots"], v["k_cache"], v["v_cache"]};
              },
          .reference =
              [](const Views& v) {
                return std::vector{expectation(v, "k"), expectation(v, "v")};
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
  return {CacheWrite::kName,
          {case_of(7, 3, 64, DType::bf16), case_of(5, 9, 256, DType::f16), case_of(70, 8, 128, DType::bf16)},
          {{"a padding row stored in slot 0", Gate::bits, "m7_h3_d64", store_padding_in_slot_zero}}};
}

}  // namespace samebits::contract
