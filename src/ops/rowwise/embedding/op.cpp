// Checks and twin of the embedding.
#include "ops/rowwise/embedding/op.hpp"

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {

template <>
struct OpTraits<Embedding> {
  static Device check(const Embedding& op) {
    Checker check(Embedding::kName);
    check.tensor("ids", op.ids).dtype(DType::i32).packed();
    check.tensor("table", op.table).dtype(kFloatTypes).rank(2).matrix();
    std::vector<std::int64_t> out_shape(op.ids.shape.begin(), op.ids.shape.end());
    out_shape.push_back(op.table.shape[1]);
    check.tensor("out", op.out)
        .dtype(kFloatTypes)
        .rank(op.ids.rank() + 1)
        .shape(Dims(out_shape))
        .matrix()
        .apart_from("ids", op.ids)
        .apart_from("table", op.table);
    return check.device();
  }
  static bool is_empty(const Embedding& op) { return op.out.elements() == 0; }
  static void twin(const Embedding& op) {
    const Matrix table = as_matrix(op.table);
    const Matrix out = as_matrix(op.out);
    parallel_for(out.rows, rows_per_piece(out.columns), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        const std::int32_t id = op.ids.as<std::int32_t>()[row];
        const bool in_table = id >= 0 && id < table.rows;
        const float filler = id < 0 ? 0.0F : float_from_bits(kNanF32);
        for (std::int64_t i = 0; i < out.columns; ++i) {
          store_float(out.row(row), out.dtype, i,
                      in_table ? load_float(table.row(id), table.dtype, i) : filler);
        }
      }
    });
  }
  static auto kernels() { return embedding_kernels(); }
};

SAMEBITS_DEFINE_OP(Embedding);

}  // namespace samebits
