// Sparse attention that looks pages up inside its loop: the form that resolved slots replace. The benchmark
// times it too.
#pragma once

#include "samebits/sparse_attention.hpp"
#include "samebits/token_lists.hpp"

namespace samebits::contract {

// For bf16 heads of 256, with tokens in place of the slots. It takes the variant and workspace that plan()
// names.
void attend_looking_up(const SparseAttention& op, const PageTable& table, const Launch& launch);

}  // namespace samebits::contract
