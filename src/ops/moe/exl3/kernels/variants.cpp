#include <array>

#include "ops/moe/exl3/kernels/by_route.hpp"
#include "ops/moe/exl3/kernels/layer.hpp"
#include "ops/moe/exl3/op.hpp"

#if SAMEBITS_HAS_CUDA
namespace samebits::exl3_moe {
namespace {

bool may_split(const Exl3Moe& op) {
  return moe::call_of(op.tokens, sizes_of(op)).routes() <= kMaxSplitRoutes;
}

template <auto LaunchProduct>
void launch_chain_of(const Layer& layer, const Launch& launch) {
  launch_chain(layer, LaunchProduct, launch);
}

template <int Rows, Split Splits, void (*LaunchLayer)(const Layer&, const Launch&)>
constexpr Variant<Exl3Moe> variant(std::string_view name, Sets sets = Sets::hopper) {
  return {
      name,
      [](const Exl3Moe& op, const Launch& launch) {
        for_each_layer(op, {Rows, Splits}, launch, [&](const Layer& layer) { LaunchLayer(layer, launch); });
      },
      Splits == Split::none ? nullptr : may_split, workspace_bytes, sets};
}

template <int Rows, Split Splits>
constexpr Variant<Exl3Moe> on_mma_tiles(std::string_view name) {
  return variant<Rows, Splits, launch_chain_of<launch_mma_product<Rows>>>(name, Sets::portable);
}

constexpr Variant<Exl3Moe> kByRoute{
    moe::kByRoute, [](const Exl3Moe& op, const Launch& launch) { launch_by_route(op, {}, launch); },
    fits_by_route, workspace_bytes, Sets::hopper};

}  // namespace

std::span<const Variant<Exl3Moe>> kernel_variants() {
  using enum Split;
  constexpr auto kShortChain = launch_chain_of<launch_product<kShortRows>>;
  constexpr auto kTallChain = launch_chain_of<launch_product<kTallRows>>;
  constexpr auto kTallestChain = launch_chain_of<launch_product<kTallestRows>>;
  static constexpr std::array kVariants{variant<kTallRows, none, kTallChain>("chain_128"),
                                        variant<kTallestRows, none, kTallestChain>("chain_144"),
                                        variant<kShortRows, none, kShortChain>("chain_32"),
                                        variant<kShortRows, fc1, kShortChain>("chain_32_split_fc1"),
                                        variant<kShortRows, both, kShortChain>("chain_32_split"),
                                        variant<kShortRows, none, launch_grid>("grid_32"),
                                        variant<kShortRows, fc1, launch_grid>("grid_32_split_fc1"),
                                        variant<kShortRows, both, launch_grid>("grid_32_split"),
                                        kByRoute,
                                        on_mma_tiles<64, none>("mma_64"),
                                        on_mma_tiles<32, none>("mma_32"),
                                        on_mma_tiles<32, fc1>("mma_32_split_fc1"),
                                        on_mma_tiles<16, none>("mma_16"),
                                        on_mma_tiles<16, fc1>("mma_16_split_fc1"),
                                        on_mma_tiles<16, both>("mma_16_split")};
  return kVariants;
}

}  // namespace samebits::exl3_moe
#endif
