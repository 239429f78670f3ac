// Ops in which no item of a row waits for another. Their twin and their kernel run one Rule, which is made
// from the op: rule(row, item), for each of its `rows` and `items`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/parallel.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {

// What a rule that only moves bytes copies at once.
struct alignas(16) ByteChunk {
  std::byte bytes[16];
};

template <class Rule>
void apply_by_item(const Rule& rule) {
  parallel_for(rule.rows, rows_per_piece(rule.items), [&](std::int64_t first, std::int64_t end) {
    for (auto row = static_cast<int>(first); row < end; ++row) {
      for (int item = 0; item < rule.items; ++item) rule(row, item);
    }
  });
}

}  // namespace samebits
