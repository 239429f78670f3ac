// Cases on FP8 caches, made from those on caches of 16 bits.
#pragma once

#include <span>
#include <string_view>

#include "harness/spec.hpp"

namespace samebits::contract {

// Adds a copy of each of these cases, with "k_cache" and "v_cache" in FP8 and "_fp8_cache" after its name.
void add_fp8_cache_cases(Spec& spec, std::initializer_list<std::string_view> names);

// Of a cache of heads in either format.
std::vector<double> values_in_heads(const TensorView& cache);

// Widens the bounds of `count` values from `first`, which share a scale, by what the format loses.
void allow_for_fp8(Expectation& expected, std::size_t first, std::size_t count);
// The largest magnitude that those values can have. If any is not finite, it makes them all NaN.
double largest_of_group(Expectation& expected, std::size_t first, std::size_t count);

}  // namespace samebits::contract
