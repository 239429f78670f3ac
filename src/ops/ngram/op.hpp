#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/ngram.hpp"

namespace samebits {

std::span<const Variant<NgramHash>> ngram_hash_kernels();
std::span<const Variant<NgramGate>> ngram_gate_kernels();

}  // namespace samebits
