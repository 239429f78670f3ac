#pragma once

#include <vector>

#include "harness/case.hpp"
#include "samebits/exl3.hpp"

namespace samebits::contract {

std::vector<Case> exl3_decode_cases();
std::vector<Case> exl3_linear_cases();

// For a call on packed CPU tensors.
Expectation exl3_expectation(const Exl3Linear& op, bool with_16_bits);

}  // namespace samebits::contract
