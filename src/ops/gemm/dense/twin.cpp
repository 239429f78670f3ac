#include "ops/gemm/dense/op.hpp"
#include "ops/gemm/twin_tiles.hpp"

namespace samebits::dense {

// The order: one tensor-core chain from +0 over all of K.
void gemm_twin(const DenseGemm& op, bool adds) {
  gemm::Problem problem = gemm::problem_of(op);
  problem.out.adds = adds;
  gemm::run_twin_tiles(problem, [&](const gemm::TwinTile& tile, gemm::TwinTile::Sums& sums) {
    if (problem.a.dtype == DType::bf16) {
      tile.multiply<Bf16>(problem, 0, problem.a.columns, sums);
    } else {
      tile.multiply<F16>(problem, 0, problem.a.columns, sums);
    }
  });
}

}  // namespace samebits::dense
