// Each of Hopper's variants wins somewhere in the sweep. Their tiles are compiled in tiles_*.cu.
#include "ops/gemm/fp8/op.hpp"

#if SAMEBITS_HAS_CUDA
#include "numerics/formats.hpp"
#include "ops/gemm/adding/op.hpp"
#include "ops/gemm/fp8/kernels/split.hpp"
#include "ops/gemm/kernels/variants.hpp"

namespace samebits::fp8 {
namespace {

using Schedules = gemm::Schedules<Fp8Gemm>;
using gemm::k1x2, gemm::k1x4, gemm::k2x1, gemm::k2x2, gemm::k4x1, gemm::kAlone, gemm::kHalf;

template <int MaxRows, int Columns, int KBlocks>
void add_tile(Schedules& list, std::initializer_list<gemm::TileUse> uses) {
  list.add_tile({MaxRows, Columns, KBlocks}, gemm::launch_tiles<E4m3, MaxRows, Columns, KBlocks>, uses);
}

template <int Splits>
void add_split(Schedules& list) {
  list.add({"split_" + std::to_string(Splits),
            [](const gemm::Problem& problem, const Launch& launch) { launch_split(problem, Splits, launch); },
            [](const gemm::Problem& problem, int sms) { return split_estimate_us(problem, Splits, sms); },
            Sets::hopper, [](const gemm::Problem& problem) { return split_fits(problem, Splits); }});
}

const Schedules& schedules() {
  static const Schedules all = [] {
    Schedules list;
    add_tile<64, 16, 2>(list, {kHalf});
    add_tile<64, 16, 4>(list, {kAlone, kHalf});
    add_tile<64, 24, 2>(list, {kAlone});
    add_tile<64, 32, 2>(list, {kAlone, kHalf, k2x1});
    add_tile<64, 32, 4>(list, {kAlone});
    add_tile<64, 48, 2>(list, {kAlone});
    add_tile<64, 56, 2>(list, {kAlone});
    add_tile<64, 64, 1>(list, {kAlone, kHalf, k2x1});
    add_tile<64, 64, 2>(list, {k2x1});
    add_tile<64, 72, 1>(list, {k2x2});
    add_tile<64, 96, 1>(list, {kAlone, k2x1});
    add_tile<128, 64, 1>(list, {kAlone, k2x1, k1x4});
    add_tile<128, 96, 1>(list, {kAlone});
    add_tile<128, 112, 1>(list, {k2x1});
    add_tile<128, 128, 1>(list, {kAlone, k1x2, k2x1});
    add_tile<128, 144, 1>(list, {kAlone, k4x1});
    add_tile<128, 192, 1>(list, {kAlone, k1x2, k2x1, k2x2, k4x1});
    add_tile<256, 128, 1>(list, {kAlone, k1x2, k2x1, k1x4});
    add_split<2>(list);
    add_split<4>(list);
    add_split<8>(list);
    list.add_portable();
    return list;
  }();
  return all;
}

}  // namespace

std::span<const Variant<Fp8Gemm>> gemm_variants() {
  static const std::vector<Variant<Fp8Gemm>> all = Schedules::variants<schedules>();
  return all;
}

std::string_view estimate_gemm_variant(const Fp8Gemm& op) { return schedules().best_estimated(op); }

}  // namespace samebits::fp8

template <>
std::span<const samebits::Variant<samebits::AddingFp8Gemm>> samebits::adding_variants() {
  static const auto all = fp8::Schedules::variants<fp8::schedules, AddingFp8Gemm>();
  return all;
}
#endif
