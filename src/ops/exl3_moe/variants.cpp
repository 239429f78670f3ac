#include "ops/exl3_moe/variants.hpp"

#include <array>

#include "ops/exl3_moe/launches.hpp"

#if SAMEBITS_HAS_CUDA
namespace samebits::exl3_moe {
namespace {

bool may_split(const Exl3Moe& op) {
  return moe::call_of(op.tokens, sizes_of(op)).routes() <= kMaxSplitRoutes;
}

template <int Rows>
void launch_chain_of(const Layer& layer, const Launch& launch) {
  launch_chain(layer, launch_product<Rows>, launch);
}

template <int Rows, Split Splits, void (*LaunchLayer)(const Layer&, const Launch&)>
constexpr Variant<Exl3Moe> variant(std::string_view name) {
  return {
      name,
      [](const Exl3Moe& op, const Launch& launch) {
        for_each_layer(op, {Rows, Splits}, launch, [&](const Layer& layer) { LaunchLayer(layer, launch); });
      },
      Splits == Split::none ? nullptr : may_split, workspace_bytes};
}

}  // namespace

std::span<const Variant<Exl3Moe>> kernel_variants() {
  using enum Split;
  constexpr auto kShortChain = launch_chain_of<kShortRows>;
  static constexpr std::array kVariants{variant<kTallRows, none, launch_chain_of<kTallRows>>("chain_128"),
                                        variant<kShortRows, none, kShortChain>("chain_32"),
                                        variant<kShortRows, fc1, kShortChain>("chain_32_split_fc1"),
                                        variant<kShortRows, both, kShortChain>("chain_32_split"),
                                        variant<kShortRows, none, launch_grid>("grid_32"),
                                        variant<kShortRows, fc1, launch_grid>("grid_32_split_fc1"),
                                        variant<kShortRows, both, launch_grid>("grid_32_split")};
  return kVariants;
}

}  // namespace samebits::exl3_moe
#endif
