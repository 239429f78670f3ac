#include <array>

#include "ops/exl3/kernels.hpp"
#include "ops/exl3/route.hpp"

#if SAMEBITS_HAS_CUDA
namespace samebits::exl3 {
namespace {

// Beyond this, decoding the weights again for every block of rows never pays.
constexpr int kMaxWarpRows = 64;

template <int Rows, bool TransformsInput>
constexpr Route kWarpRoute{InputLayout::fragments, Rows, TransformsInput, true};

template <int Rows, bool TransformsInput>
constexpr Variant<Exl3Linear> on_warps(std::string_view name) {
  return {name,
          [](const Exl3Linear& op, const Launch& launch) {
            const auto product = [](const Problem& part, const Buffers& buffers, const Launch& how) {
              launch_warp_product(part, buffers, how, Rows);
            };
            launch_route(problem_of(op), kWarpRoute<Rows, TransformsInput>, product, launch);
          },
          [](const Exl3Linear& op) {
            const Problem problem = problem_of(op);
            return problem.rows() <= kMaxWarpRows && warp_product_fits(problem, Rows);
          },
          [](const Exl3Linear& op) {
            return workspace_bytes(problem_of(op), kWarpRoute<Rows, TransformsInput>);
          }};
}

template <int Rows, bool Splits>
constexpr Route kTileRoute{InputLayout::sorted_rows, Rows, false, Splits};

template <int Rows, bool Splits>
constexpr Variant<Exl3Linear> on_tiles(std::string_view name) {
  return {name,
          [](const Exl3Linear& op, const Launch& launch) {
            launch_route(problem_of(op), kTileRoute<Rows, Splits>, launch_tile_product<Rows>, launch);
          },
          nullptr,
          [](const Exl3Linear& op) { return workspace_bytes(problem_of(op), kTileRoute<Rows, Splits>); }};
}

}  // namespace

std::span<const Variant<Exl3Linear>> linear_variants() {
  static constexpr std::array kVariants{
      on_warps<8, true>("warps_8_fused"),   on_warps<8, false>("warps_8"),
      on_warps<16, true>("warps_16_fused"), on_warps<16, false>("warps_16"),
      on_tiles<256, false>("tile_256"),     on_tiles<256, true>("tile_256_split"),
      on_tiles<128, false>("tile_128"),     on_tiles<128, true>("tile_128_split"),
      on_tiles<64, false>("tile_64"),       on_tiles<64, true>("tile_64_split"),
      on_tiles<32, false>("tile_32"),       on_tiles<32, true>("tile_32_split")};
  return kVariants;
}

}  // namespace samebits::exl3
#endif
