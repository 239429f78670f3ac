#pragma once

#include <cstdint>
#include <span>

#include "core/variant.hpp"
#include "samebits/ngram.hpp"

namespace samebits {

// Not included, since nvcc cannot compile every version of fmt.
class Checker;

// Checks that every row that `scheme` can give is below `table_rows`, and fits an i32.
void check_scheme(const Checker& check, const NgramScheme& scheme, std::int64_t table_rows);
void check_contexts(Checker& check, const TensorView& contexts, const NgramScheme& scheme);

std::span<const Variant<NgramHash>> ngram_hash_kernels();
std::span<const Variant<NgramGate>> ngram_gate_kernels();

}  // namespace samebits
