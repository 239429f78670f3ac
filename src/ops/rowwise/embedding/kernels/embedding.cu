// The kernel of the embedding: eight values to a thread.
#include "core/matrix.hpp"
#include "ops/rowwise/embedding/op.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

template <bool Vector>
__global__ void __launch_bounds__(kRowGridThreads)
    gather_rows(const std::int32_t* ids, Matrix table, Matrix out) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const int id = ids[blockIdx.x];
  const int width = static_cast<int>(out.columns);
  for_each_item(ceil_div(width, kVecSize), [&](int item) {
    const int column = item * kVecSize;
    const Vec8 vec = id >= 0 && id < table.rows
                         ? widen(load_raw<Vector>(table.row(id), table.dtype, column, width), table.dtype)
                         : filled_vec(id < 0 ? 0.0F : float_from_bits(kNanF32));
    store_vec<Vector>(out.row(blockIdx.x), out.dtype, column, width, vec);
  });
}

template <bool Vector>
void launch_embedding(const Embedding& op, const Launch& launch) {
  const Matrix out = as_matrix(op.out);
  launch_kernel<gather_rows<Vector>>(row_grid(out.rows, ceil_div(out.columns, kVecSize)), launch.stream,
                                     op.ids.as<const std::int32_t>(), as_matrix(op.table), out);
}

bool allows_vectors(const Embedding& op) {
  return whole_aligned_vecs(op.out.shape[-1], as_matrix(op.table), as_matrix(op.out));
}

}  // namespace

std::span<const Variant<Embedding>> embedding_kernels() {
  static constexpr Variant<Embedding> kVariants[] = {
      {"vector", launch_embedding<true>, allows_vectors},
      {"scalar", launch_embedding<false>},
  };
  return kVariants;
}

}  // namespace samebits
