#pragma once

#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

std::vector<Case> sparse_attention_cases();
std::vector<Case> sparse_partials_cases();
std::vector<Case> merge_partials_cases();

}  // namespace samebits::contract
