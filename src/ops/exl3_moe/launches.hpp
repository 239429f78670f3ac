// The two ways to run a layer's phases on a GPU.
#pragma once

#include <functional>

#include "ops/exl3_moe/layer.hpp"
#include "ops/exl3_moe/twin.hpp"

namespace samebits::exl3_moe {

// In tiles of `Rows` rows, which is the height of the layer's blocks.
template <int Rows>
void launch_product(const Layer& layer, const Product& product, const Launch& launch);

// The same on mma.sync, for the portable set. `Rows` is 16, 32 or 64.
template <int Rows>
void launch_mma_product(const Layer& layer, const Product& product, const Launch& launch);

using ProductLauncher = std::function<void(const Layer&, const Product&, const Launch&)>;

// A dependent launch for each phase.
void launch_chain(const Layer& layer, const ProductLauncher& launch_product, const Launch& launch);

// All phases in one cooperative grid, with blocks of kShortRows. With many routes, their packing comes before
// it.
void launch_grid(const Layer& layer, const Launch& launch);

// Calls launch_layer(layer) for each part of the call.
template <class LaunchLayer>
void for_each_layer(const Exl3Moe& op, Tiling tiling, const Launch& launch, const LaunchLayer& launch_layer) {
  moe::call_of(op.tokens, sizes_of(op)).for_each_part([&](const moe::Call& part) {
    WorkspaceCursor workspace(launch.workspace.data());
    launch_layer(layer_of(op.experts, part, tiling, workspace));
  });
}

}  // namespace samebits::exl3_moe
