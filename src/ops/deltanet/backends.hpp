#pragma once

#include <cstddef>
#include <span>

#include "core/variant.hpp"
#include "ops/deltanet/call.hpp"

namespace samebits::deltanet {

void conv_twin(const CausalConv& op);
void norm_twin(const GatedNorm& op);
void net_twin(const GatedDeltaNet& op);

std::span<const Variant<CausalConv>> conv_kernels();
std::span<const Variant<GatedNorm>> norm_kernels();
std::span<const Variant<GatedDeltaNet>> net_kernels();

// The launches of a delta net that are not staged. The first fills call.norm.x and updates the matrices.
void launch_direct(const NetCall& call, int columns_per_lane, Stream stream);
// Applies the norm, and only now updates the rings, since nothing reads them any more.
void launch_finish(const NetCall& call, bool beside_gemm, Stream stream);

std::size_t staging_bytes(const NetCall& call);

}  // namespace samebits::deltanet
