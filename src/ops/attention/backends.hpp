#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/attention.hpp"

namespace samebits::attention {

void paged_attention_twin(const PagedAttention& op);
std::span<const Variant<PagedAttention>> paged_attention_kernels();
std::string_view choose_paged_attention(const PagedAttention& op);

std::span<const Variant<CacheWrite>> cache_write_kernels();

}  // namespace samebits::attention
