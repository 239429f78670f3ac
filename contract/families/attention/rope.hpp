// What the ops that hold a RoPE have in common.
#pragma once

#include "harness/case.hpp"
#include "samebits/rope.hpp"

namespace samebits::contract {

// Token 2 is padding, and token 3 lies past the table.
Operand rope_positions(std::int64_t tokens, const RopeConfig& config);
Operand rope_table(const RopeConfig& config);

// The rotation of `x`, of `shape` [tokens, heads, head_size], whose values are within its bound.
Expectation rotated(const Expectation& x, const Dims& shape, const TensorView& positions,
                    const RopeConfig& config);

}  // namespace samebits::contract
