#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/sampling.hpp"

namespace samebits {

std::span<const Variant<GreedyChoice>> greedy_choice_kernels();
std::span<const Variant<Sample>> sample_kernels();

}  // namespace samebits
