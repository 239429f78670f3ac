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

template <int Rows, Split Splits = Split::none>
constexpr Variant<Exl3Moe> chain(std::string_view name) {
  return variant<Rows, Splits, launch_chain_of<Rows>>(name);
}

template <int Rows, Split Splits = Split::none>
constexpr Variant<Exl3Moe> grid(std::string_view name) {
  return variant<Rows, Splits, launch_grid<Rows>>(name);
}

}  // namespace

std::span<const Variant<Exl3Moe>> kernel_variants() {
  static constexpr std::array kVariants{chain<64>("chain_64"),
                                        chain<96>("chain_96"),
                                        chain<128>("chain_128"),
                                        chain<32>("chain_32"),
                                        chain<16>("chain_16"),
                                        chain<16, Split::fc1>("chain_16_split_fc1"),
                                        chain<16, Split::both>("chain_16_split"),
                                        grid<64>("grid_64"),
                                        grid<16>("grid_16"),
                                        grid<16, Split::fc1>("grid_16_split_fc1"),
                                        grid<16, Split::both>("grid_16_split")};
  return kVariants;
}

}  // namespace samebits::exl3_moe
#endif
