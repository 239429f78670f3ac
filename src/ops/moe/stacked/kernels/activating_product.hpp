#pragma once

#include "ops/gemm/kernels/grouped_product.hpp"
#include "ops/moe/stacked/kernels/operands.hpp"
#include "ops/moe/stacked/op.hpp"

namespace samebits::moe {

inline constexpr grouped::Schedule kActivatingSchedule{
    .name = kActivating, .shape = {128, 256, 1}, .claims_tiles = true, .pairs = true};

// FC1 from product.sources, with the activation, which it stores as FC2's operand. The projections are gate
// and up, and the output of each is `target.values`. It lets the next kernel start as the grouped product
// does.
void launch_activating_product(const grouped::Product& product, const Activation& activation,
                               const PackedOperand& target, const Launch& launch);

}  // namespace samebits::moe
