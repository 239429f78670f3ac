#include "families/attention/token_rows.hpp"

#include <algorithm>

#include "core/portable.hpp"
#include "families/attention/rope.hpp"
#include "reference/token_lists.hpp"

namespace samebits::contract {

using enum DType;

std::vector<Operand> TokenPages::operands() const {
  std::vector<std::int32_t> positions(rows());
  std::vector<std::int32_t> requests(rows());
  std::vector<std::int32_t> starts{0};
  std::vector<std::int32_t> pages;
  for (std::int64_t row = rows() - 1; row >= 0; --row) {
    const bool continues = row + 1 < rows() && lengths[row] == lengths[row + 1];
    positions[row] = continues ? positions[row + 1] - 1 : lengths[row] - 1;
    if (!continues) {
      for (int i = 0; i < ceil_div(lengths[row], kPageSize); ++i) {
        const std::uint64_t bits = random_bits(row, i);
        const bool is_hole = has_holes && (row % 4 == 1 || i / 3 % 4 == 1);
        pages.push_back(
            static_cast<std::int32_t>(is_hole ? (bits % 2 == 0 ? -1 : kPages) : 1 + bits % (kPages - 1)));
      }
      pages.insert(pages.end(), 2, 0);
      starts.push_back(static_cast<std::int32_t>(pages.size()));
    }
    requests[row] = lengths[row] == 0 ? -1 : static_cast<std::int32_t>(starts.size() - 2);
  }

  const auto listed = [](const char* name, const std::vector<std::int32_t>& values, bool shrinks = false) {
    return input(name, i32, {std::ssize(values)}, integers([=](std::int64_t index, const Draw& draw) {
                   return shrinks && draw.number > 0 ? values[index] * 2 / 3 : values[index];
                 }));
  };
  return {listed("positions", positions, true).by_row(), listed("requests", requests).by_row(),
          listed("kv_indptr", starts), listed("kv_indices", pages)};
}

RowPlaces places_in(const Views& views) {
  return {views["positions"], views["requests"], views["kv_indptr"], views["kv_indices"]};
}

std::int64_t slot_of(const Views& views, std::int64_t row, std::int64_t token) {
  const std::int32_t* range =
      views["kv_indptr"].as<std::int32_t>() + views["requests"].as<std::int32_t>()[row];
  const std::int32_t* pages = views["kv_indices"].as<std::int32_t>();
  return reference::slot_of(token, std::span(pages + range[0], pages + range[1]), TokenPages::kPageSize,
                            TokenPages::kPages);
}

std::vector<Operand> new_rows(std::int64_t rows) {
  const auto slots = [](int draw, Window window) {
    std::vector<std::int32_t> own;
    for (std::int64_t page = 0; page < window.count; ++page) {
      const std::int64_t row = window.first + page + draw;
      own.push_back(static_cast<std::int32_t>(
          row % 7 == 5 ? -1
                       : (row % 7 == 6 ? window.count : page) * kWrittenPageSize + row % kWrittenPageSize));
    }
    return own;
  };
  return {rope_positions(rows, kRowRope), rope_table(kRowRope), description("slots", rows, slots)};
}

void rotate_columns(Expectation& x, std::int64_t width, std::int64_t first, bool interleaved,
                    const Views& views) {
  constexpr std::int64_t kSize = kRowRope.rotary_size;
  const std::int64_t count = std::ssize(x.exact) / width * kSize;
  // With the even columns first, pairs are halves.
  const auto place = [&](std::int64_t i) {
    const std::int64_t column = i % kSize;
    return i / kSize * width + first +
           (interleaved ? column % (kSize / 2) * 2 + column / (kSize / 2) : column);
  };
  Expectation halves;
  for (std::int64_t i = 0; i < count; ++i) {
    halves.exact.push_back(x.exact[place(i)]);
    halves.bound.push_back(x.bound[place(i)]);
  }
  const std::int64_t rows = views["positions"].shape[0];
  halves = rotated(halves, {rows, count / rows / kSize, kSize}, views["positions"], kRowRope);
  for (std::int64_t i = 0; i < count; ++i) {
    x.exact[place(i)] = halves.exact[i];
    x.bound[place(i)] = halves.bound[i];
  }
}

Expectation after_writing(Expectation cache, const Expectation& rows, const Views& views) {
  const TensorView slots = views["slots"];
  const std::int64_t width = std::ssize(rows.exact) / slots.shape[0];
  cache.bound.resize(cache.exact.size());
  for (std::int64_t row = 0; row < slots.shape[0]; ++row) {
    const std::int64_t slot = slots.as<std::int32_t>()[row];
    if (slot < 0 || slot * width >= std::ssize(cache.exact)) continue;
    std::copy_n(&rows.exact[row * width], width, &cache.exact[slot * width]);
    if (!rows.bound.empty()) std::copy_n(&rows.bound[row * width], width, &cache.bound[slot * width]);
  }
  return cache;
}

}  // namespace samebits::contract
