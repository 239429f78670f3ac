#include <algorithm>
#include <cmath>

#include "ops/gemm/fp8/op.hpp"
#include "ops/gemm/twin_tiles.hpp"

namespace samebits::fp8 {
namespace {

using gemm::TwinTile;

static_assert(kFp8Block % TwinTile::kColumns == 0, "a tile must lie within one row of weight scales");

SAMEBITS_CPU_CLONES void add_scaled_block(const gemm::Problem& problem, const TwinTile& tile,
                                          std::int64_t block, const TwinTile::Sums& partial,
                                          TwinTile::Sums& sums) {
  const float b_scale = problem.b_scale.row<const float>(tile.first_column / kFp8Block)[block];
  for (std::int64_t i = 0; i < tile.rows; ++i) {
    const float scale = problem.a_scale.row<const float>(tile.first_row + i)[block] * b_scale;
    for (std::int64_t j = i * TwinTile::kColumns; j < (i + 1) * TwinTile::kColumns; ++j) {
      sums[j] = std::fma(scale, partial[j], sums[j]);
    }
  }
}

}  // namespace

// The order: for each block of K, ascending, a tensor-core chain from +0 and one fma into the total.
void gemm_twin(const Fp8Gemm& op, bool adds) {
  gemm::Problem problem = gemm::problem_of(op);
  problem.out.adds = adds;
  const std::int64_t depth = problem.a.columns;
  gemm::run_twin_tiles(problem, [&](const TwinTile& tile, TwinTile::Sums& sums) {
    TwinTile::Sums partial;
    tile.clear(sums);
    for (std::int64_t k = 0; k < depth; k += kFp8Block) {
      tile.multiply<E4m3>(problem, k, std::min(kFp8Block, depth - k), partial);
      add_scaled_block(problem, tile, k / kFp8Block, partial, sums);
    }
  });
}

}  // namespace samebits::fp8
