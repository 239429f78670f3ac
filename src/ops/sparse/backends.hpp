#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/sparse_attention.hpp"

namespace samebits::sparse {

void attention_twin(const SparseAttention& op);
void partials_twin(const SparsePartials& op);
void merge_twin(const MergePartials& op);

std::span<const Variant<SparseAttention>> attention_variants();
std::span<const Variant<SparsePartials>> partials_variants();
std::span<const Variant<MergePartials>> merge_variants();
std::string_view choose_attention(const SparseAttention& op);

void launch_merge(const MergePartials& op, const Launch& launch);

}  // namespace samebits::sparse
