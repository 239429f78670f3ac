// Each of Hopper's variants wins somewhere in the sweep. Their tiles are compiled in tiles_*.cu.
#include "ops/gemm/dense/op.hpp"

#if SAMEBITS_HAS_CUDA
#include "numerics/formats.hpp"
#include "ops/gemm/adding/op.hpp"
#include "ops/gemm/kernels/variants.hpp"

namespace samebits::dense {
namespace {

using Schedules = gemm::Schedules<DenseGemm>;
using gemm::k1x2, gemm::k1x4, gemm::k2x1, gemm::k2x2, gemm::k4x1, gemm::kAlone, gemm::kHalf;

template <int MaxRows, int Columns, int KBlocks>
void add_tile(Schedules& list, std::initializer_list<gemm::TileUse> uses) {
  const auto launcher = [](const gemm::Problem& problem, const gemm::TileSchedule& tiles,
                           const Launch& launch) {
    if (problem.a.dtype == DType::f16)
      return gemm::launch_tiles<F16, MaxRows, Columns, KBlocks>(problem, tiles, launch);
    gemm::launch_tiles<Bf16, MaxRows, Columns, KBlocks>(problem, tiles, launch);
  };
  list.add_tile({MaxRows, Columns, KBlocks}, launcher, uses);
}

const Schedules& schedules() {
  static const Schedules all = [] {
    Schedules list;
    add_tile<64, 8, 8>(list, {kAlone});
    add_tile<64, 16, 4>(list, {kAlone, kHalf});
    add_tile<64, 24, 4>(list, {kAlone});
    add_tile<64, 32, 4>(list, {kAlone});
    add_tile<64, 40, 2>(list, {kAlone, k2x1, k4x1});
    add_tile<64, 56, 2>(list, {kAlone});
    add_tile<64, 64, 2>(list, {k2x1});
    add_tile<64, 72, 2>(list, {k2x2, k4x1});
    add_tile<64, 96, 1>(list, {k1x2, k4x1});
    add_tile<128, 64, 1>(list, {k2x1, k1x4});
    add_tile<128, 96, 1>(list, {kAlone, k1x2, k2x2});
    add_tile<128, 112, 1>(list, {k2x1});
    add_tile<128, 128, 1>(list, {kAlone, k2x1});
    add_tile<128, 144, 1>(list, {kAlone, k1x2});
    add_tile<128, 176, 1>(list, {kAlone});
    add_tile<128, 192, 1>(list, {kAlone});
    add_tile<128, 224, 1>(list, {k2x1});
    add_tile<128, 256, 1>(list, {kAlone, k2x1});
    add_tile<256, 128, 1>(list, {k2x1});
    list.add_portable();
    return list;
  }();
  return all;
}

}  // namespace

std::span<const Variant<DenseGemm>> gemm_variants() {
  static const std::vector<Variant<DenseGemm>> all = Schedules::variants<schedules>();
  return all;
}

std::string_view estimate_gemm_variant(const DenseGemm& op) { return schedules().best_estimated(op); }

}  // namespace samebits::dense

template <>
std::span<const samebits::Variant<samebits::AddingDenseGemm>> samebits::adding_variants() {
  static const auto all = dense::Schedules::variants<dense::schedules, AddingDenseGemm>();
  return all;
}
#endif
