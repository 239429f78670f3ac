#pragma once

#include "core/check.hpp"

namespace samebits {

// `q` is [tokens, heads, head_size].
inline void check_positions_and_table(Checker& check, const TensorView& q, const TensorView& positions,
                                      const TensorView& table) {
  check.tensor("positions", positions).dtype(DType::i32).shape({q.shape[0]}).packed();
  check.tensor("table", table).dtype(DType::f32).rank(2).matrix();
  check.require(table.shape[1] % 2 == 0 && table.shape[1] <= q.shape[2],
                "table must have an even width of at most the head size {}, not {}", q.shape[2],
                table.shape[1]);
}

}  // namespace samebits
