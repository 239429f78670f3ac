#pragma once

#include <span>

#include "core/variant.hpp"
#include "ops/moe/call.hpp"
#include "samebits/moe_combine.hpp"

namespace samebits::moe {

// As a layer whose experts are the rows of `routes`, and whose ids are `rows`.
Call call_of(const MoeCombine& op);

std::span<const Variant<MoeCombine>> combine_kernels();

}  // namespace samebits::moe
