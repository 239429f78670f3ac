#include <array>
#include <utility>

#include "ops/exl3/kernels.hpp"

#if SAMEBITS_HAS_CUDA
namespace samebits::exl3 {
namespace {

// Beyond this, decoding the weights again for every block of rows never pays.
constexpr int kMaxWarpRows = 64;

template <int Rows>
constexpr Schedule on_warps(std::string_view name, bool transforms_input) {
  return {name,
          {InputLayout::fragments, Rows, transforms_input, true},
          [](const Problem& part, const Buffers& buffers, const Launch& launch) {
            launch_warp_product(part, buffers, launch, Rows);
          },
          [](const Problem& problem) {
            return problem.rows() <= kMaxWarpRows && warp_product_fits(problem, Rows);
          }};
}

template <int Rows>
constexpr Schedule on_tiles(std::string_view name, bool splits) {
  return {
      name, {InputLayout::sorted_rows, Rows, false, splits}, launch_tile_product<Rows>, [](const Problem&) {
        return true;
      }};
}

constexpr std::array kSchedules{on_warps<8>("warps_8_fused", true),   on_warps<8>("warps_8", false),
                                on_warps<16>("warps_16_fused", true), on_warps<16>("warps_16", false),
                                on_tiles<256>("tile_256", false),     on_tiles<256>("tile_256_split", true),
                                on_tiles<128>("tile_128", false),     on_tiles<128>("tile_128_split", true),
                                on_tiles<64>("tile_64", false),       on_tiles<64>("tile_64_split", true),
                                on_tiles<32>("tile_32", false),       on_tiles<32>("tile_32_split", true)};

template <std::size_t Index>
constexpr Variant<Exl3Linear> variant_at() {
  return {kSchedules[Index].name,
          [](const Exl3Linear& op, const Launch& launch) {
            launch_route(problem_of(op), kSchedules[Index].route, kSchedules[Index].product, launch);
          },
          [](const Exl3Linear& op) { return kSchedules[Index].takes(problem_of(op)); },
          [](const Exl3Linear& op) { return workspace_bytes(problem_of(op), kSchedules[Index].route); }};
}

template <std::size_t... Index>
constexpr auto variants_at(std::index_sequence<Index...> /*indices*/) {
  return std::array{variant_at<Index>()...};
}

}  // namespace

std::span<const Schedule> linear_schedules() { return kSchedules; }

std::span<const Variant<Exl3Linear>> linear_variants() {
  static constexpr std::array kVariants = variants_at(std::make_index_sequence<kSchedules.size()>());
  return kVariants;
}

}  // namespace samebits::exl3
#endif
