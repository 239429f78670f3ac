#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/kernel_set.hpp"
#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/gemm/exl3/op.hpp"
#include "ops/gemm/exl3/swiglu.hpp"

#if SAMEBITS_HAS_CUDA
namespace samebits::exl3 {
namespace {

// Beyond this, decoding the weights again for every block of rows never pays.
constexpr int kMaxWarpRows = 64;

template <int Rows, std::size_t SharedBytes>
bool fits_warps(const Problem& problem) {
  return problem.rows() <= kMaxWarpRows && staged_bytes(problem, Rows) <= SharedBytes;
}

template <int MaxRows>
bool has_at_most(const Problem& problem) {
  return problem.rows() <= MaxRows;
}

bool takes_all(const Problem& /*problem*/) { return true; }

template <int Rows>
constexpr Schedule on_warps(std::string_view name, bool transforms_input) {
  return {name,
          {InputLayout::fragments, Rows, transforms_input, true},
          [](Jobs jobs, const Launch& launch) { launch_warp_product(jobs, launch, Rows); },
          fits_warps<Rows, kMaxSharedBytes>};
}

constexpr Schedule on_portable_warps(std::string_view name, bool transforms_input) {
  return {name,
          {InputLayout::fragments, 8, transforms_input, true},
          launch_portable_warp_product,
          fits_warps<8, kPortableSharedBytes>,
          Sets::portable};
}

template <int Rows>
constexpr Schedule on_tiles(std::string_view name, bool splits) {
  return {name, {InputLayout::sorted_rows, Rows, false, splits}, launch_tile_product<Rows, false>, takes_all};
}

template <int Rows>
constexpr Schedule on_mma_tiles(std::string_view name, bool splits,
                                bool (*takes)(const Problem&) = takes_all) {
  return {
      name, {InputLayout::sorted_rows, Rows, false, splits}, launch_mma_product<Rows>, takes, Sets::portable};
}

constexpr std::array kSchedules{on_warps<8>("warps_8_fused", true),
                                on_warps<8>("warps_8", false),
                                on_warps<16>("warps_16_fused", true),
                                on_warps<16>("warps_16", false),
                                on_tiles<256>("tile_256", false),
                                on_tiles<256>("tile_256_split", true),
                                on_tiles<128>("tile_128", false),
                                on_tiles<128>("tile_128_split", true),
                                on_tiles<64>("tile_64", false),
                                on_tiles<64>("tile_64_split", true),
                                on_tiles<32>("tile_32", false),
                                on_tiles<32>("tile_32_split", true),
                                on_tiles<16>("tile_16", false),
                                on_tiles<16>("tile_16_split", true),
                                on_portable_warps("mma_warps_fused", true),
                                on_portable_warps("mma_warps", false),
                                on_mma_tiles<128>("mma_128", false),
                                on_mma_tiles<128>("mma_128_split", true),
                                on_mma_tiles<64>("mma_64", false),
                                on_mma_tiles<64>("mma_64_split", true),
                                on_mma_tiles<32>("mma_32", false),
                                on_mma_tiles<32>("mma_32_split", true),
                                on_mma_tiles<16>("mma_16", false),
                                on_mma_tiles<16>("mma_16_split", true)};

constexpr bool is_in_tiles(const Schedule& schedule) {
  return schedule.launch_plan.layout == InputLayout::sorted_rows;
}

template <class Op, std::size_t Index>
constexpr Variant<Op> variant_at() {
  return {kSchedules[Index].name,
          [](const Op& op, const Launch& launch) {
            launch_in_parts(problem_of(op), kSchedules[Index].launch_plan, kSchedules[Index].product, launch);
          },
          [](const Op& op) { return kSchedules[Index].takes(problem_of(op)); },
          [](const Op& op) { return workspace_bytes(problem_of(op), kSchedules[Index].launch_plan); },
          kSchedules[Index].sets};
}

template <std::size_t... Index>
constexpr auto variants_at(std::index_sequence<Index...> /*indices*/) {
  return std::array{variant_at<Exl3Linear, Index>()...};
}

constexpr Schedule together_on_warps(std::string_view name, bool transforms_input) {
  Schedule schedule = on_warps<8>(name, transforms_input);
  schedule.product = launch_shared_warp_product;
  return schedule;
}

// Unless they are Shared, the layers share only the transform's launch.
template <int Rows, int MaxRows, bool Shared = Rows <= 64>
constexpr Schedule together_on_tiles(std::string_view name, bool splits) {
  return {name,
          {InputLayout::sorted_rows, Rows, false, splits},
          launch_tile_product<Rows, Shared>,
          has_at_most<MaxRows>};
}

// The limits on rows bound the workspace.
constexpr std::array kTogether{together_on_warps("warps_8_fused", true),
                               together_on_warps("warps_8", false),
                               together_on_tiles<32, 256>("tile_32_split", true),
                               together_on_tiles<32, 256>("tile_32", false),
                               together_on_tiles<16, 256>("tile_16_split", true),
                               together_on_tiles<16, 256>("tile_16", false),
                               together_on_tiles<64, 256>("tile_64_split", true),
                               together_on_tiles<64, 8192>("tile_64", false),
                               together_on_tiles<128, 8192>("tile_128", false),
                               together_on_tiles<256, 8192>("tile_256", false),
                               together_on_tiles<256, 8192, true>("tile_256_shared", false),
                               on_portable_warps("mma_warps_fused", true),
                               on_portable_warps("mma_warps", false),
                               on_mma_tiles<16>("mma_16_split", true, has_at_most<256>),
                               on_mma_tiles<32>("mma_32_split", true, has_at_most<256>),
                               on_mma_tiles<32>("mma_32", false, has_at_most<256>),
                               on_mma_tiles<64>("mma_64_split", true, has_at_most<256>),
                               on_mma_tiles<64>("mma_64", false, has_at_most<8192>),
                               on_mma_tiles<128>("mma_128", false, has_at_most<8192>)};

std::vector<Problem> problems_of(const Exl3Linears& op) {
  std::vector<Problem> problems(op.layers.size());
  std::ranges::transform(op.layers, problems.begin(),
                         [](const Exl3Linear& layer) { return problem_of(layer); });
  return problems;
}

template <std::size_t Index>
constexpr Variant<Exl3Linears> together_at() {
  return {kTogether[Index].name,
          [](const Exl3Linears& op, const Launch& launch) {
            launch_together(problems_of(op), kTogether[Index].launch_plan, kTogether[Index].product, launch);
          },
          [](const Exl3Linears& op) { return kTogether[Index].takes(problem_of(op.layers.front())); },
          [](const Exl3Linears& op) {
            return workspace_bytes_together(problems_of(op), kTogether[Index].launch_plan);
          },
          kTogether[Index].sets};
}

template <std::size_t Index>
constexpr Variant<Exl3SwiGlu> activating_at() {
  return {kTogether[Index].name,
          [](const Exl3SwiGlu& op, const Launch& launch) {
            launch_together(problems_of({{op.gate, op.up}}), kTogether[Index].launch_plan,
                            kTogether[Index].product, launch, &op.activation);
          },
          [](const Exl3SwiGlu& op) { return kTogether[Index].takes(problem_of(op.gate)); },
          [](const Exl3SwiGlu& op) {
            return workspace_bytes_together(problems_of({{op.gate, op.up}}), kTogether[Index].launch_plan);
          },
          kTogether[Index].sets};
}

constexpr Variant<Exl3Linears> kInTurn{
    "in_turn",
    [](const Exl3Linears& op, const Launch& launch) {
      for (const Exl3Linear& layer : op.layers)
        run(layer, {.stream = launch.stream, .workspace = launch.workspace, .max_sms = launch.max_sms});
    },
    nullptr,
    [](const Exl3Linears& op) {
      std::size_t bytes = 0;
      for (const Exl3Linear& layer : op.layers) bytes = std::max(bytes, plan(layer).workspace_bytes);
      return bytes;
    }};

}  // namespace

std::span<const Schedule> linear_schedules() { return kSchedules; }

std::span<const Variant<Exl3Linear>> linear_variants() {
  static constexpr std::array kVariants = variants_at(std::make_index_sequence<kSchedules.size()>());
  return kVariants;
}

std::span<const Variant<Exl3Linears>> linears_variants() {
  static constexpr std::array kVariants = []<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::array{kInTurn, together_at<Index>()...};
  }
  (std::make_index_sequence<kTogether.size()>());
  return kVariants;
}

}  // namespace samebits::exl3

std::span<const samebits::Variant<samebits::FusedExl3Linear>> samebits::fused_exl3_linear_variants() {
  static const auto all = []<std::size_t... Index>(std::index_sequence<Index...>) {
    std::vector<Variant<FusedExl3Linear>> list;
    ((exl3::is_in_tiles(exl3::kSchedules[Index]) ? list.push_back(exl3::variant_at<FusedExl3Linear, Index>())
                                                 : void()),
     ...);
    return list;
  }
  (std::make_index_sequence<exl3::kSchedules.size()>());
  return all;
}

std::span<const samebits::Variant<samebits::Exl3SwiGlu>> samebits::exl3_swiglu_variants() {
  static const auto all = []<std::size_t... Index>(std::index_sequence<Index...>) {
    std::vector<Variant<Exl3SwiGlu>> list;
    ((exl3::kTogether[Index].launch_plan.splits ? list.push_back(exl3::activating_at<Index>()) : void()),
     ...);
    return list;
  }
  (std::make_index_sequence<exl3::kTogether.size()>());
  return all;
}
#endif
