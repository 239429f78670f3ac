// The twins and the kernel variants. All need checked arguments.
#pragma once

#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits::hyper {

void twin(const HyperInject& op);
void twin(const HyperGates& op);
void twin(const HyperMean& op);
void twin(const HyperMix& op);

std::span<const Variant<HyperInject>> inject_kernels();
std::span<const Variant<HyperGates>> gates_kernels();
std::span<const Variant<HyperMean>> mean_kernels();
std::span<const Variant<HyperMix>> mix_kernels();

// For shapes that were not swept.
std::string_view estimate_mix_variant(const HyperMix& op);

}  // namespace samebits::hyper
