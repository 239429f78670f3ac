// What the ops that write a paged cache have in common.
#pragma once

#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

// "slots", "k_cache" and "v_cache" for rows of `shape` [rows, kv_heads, head_size].
std::vector<Operand> with_cache(std::vector<Operand> operands, const Dims& shape, DType dtype);

// The cache of the operand `rows.operand`, after these rows are written to it.
Expectation cached(const Expectation& rows, const Views& views);

}  // namespace samebits::contract
