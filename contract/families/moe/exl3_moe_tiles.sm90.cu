#include "families/moe/exl3_moe_tiles.hpp"
#include "ops/moe/exl3/kernels/product_kernel.cuh"

namespace samebits::exl3_moe {
extern template void launch_product<kTallRows>(const Layer&, const Product&, const Launch&);
}

namespace samebits::contract {
namespace {

using namespace exl3_moe;

constexpr int kNaiveRows = 8;

__global__ void take_neighbours_experts(moe::Packing packing) {
  for (int block = 0; block + 1 < *packing.block_count; ++block)
    packing.blocks[block].group = packing.blocks[block + 1].group;
}

void launch_chains(const Exl3Moe& op, int rows, const Launch& launch, const ProductLauncher& product) {
  for_each_layer(op, {rows}, launch, [&](const Layer& layer) { launch_chain(layer, product, launch); });
}

}  // namespace

void launch_8_row_tiles(const Exl3Moe& op, const Launch& launch) {
  launch_chains(op, kNaiveRows, launch, launch_product<kNaiveRows>);
}

void launch_8_row_tiles_of_neighbours(const Exl3Moe& op, const Launch& launch) {
  launch_chains(op, kNaiveRows, launch, [](const Layer& layer, const Product& product, const Launch& how) {
    if (product.is_fc1) take_neighbours_experts<<<1, 1, 0, how.stream>>>(layer.packing);
    launch_product<kNaiveRows>(layer, product, how);
  });
}

void launch_unsegmented_tall_tiles(const Exl3Moe& op, const Launch& launch) {
  launch_chains(op, kTallRows, launch, [](const Layer& layer, Product product, const Launch& how) {
    product.segments = 1;
    launch_product<kTallRows>(layer, product, how);
  });
}

}  // namespace samebits::contract
