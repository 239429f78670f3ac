#include "families/add.hpp"

#include "core/has_cuda.hpp"
#include "harness/session.hpp"

namespace samebits::contract {

void add(const TensorView& left, const TensorView& right, const TensorView& out, Session& session) {
  const Addition addition{as_matrix(left), as_matrix(right), as_matrix(out)};
  if constexpr (kHasCuda) {
    if (session.device().is_cuda()) return add_on_gpu(addition, session.stream());
  }
  for (std::int64_t row = 0; row < addition.out.rows; ++row) {
    for (std::int64_t column = 0; column < addition.out.columns; ++column) addition.compute(row, column);
  }
}

}  // namespace samebits::contract
