#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "harness/case.hpp"
#include "samebits/exl3.hpp"

namespace samebits::contract {

constexpr std::string_view name_of(Exl3Codebook codebook) {
  return std::array{"3inst", "mcg", "mul1"}.at(static_cast<std::size_t>(codebook));
}

// Uniformly random bits.
void fill_trellis(const TensorView& view, const Draw& draw);

std::vector<Case> exl3_decode_cases();
std::vector<Case> exl3_linear_cases();
std::vector<Case> exl3_linears_cases();
std::vector<Case> exl3_swiglu_cases();
std::vector<Case> fused_exl3_linear_cases();

// For a call on packed CPU tensors.
Expectation exl3_expectation(const Exl3Linear& op, bool with_16_bits);

}  // namespace samebits::contract
