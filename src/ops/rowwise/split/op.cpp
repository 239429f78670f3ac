#include "ops/rowwise/split/op.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"

namespace samebits {

SplitRule::SplitRule(const SplitColumns& op)
    : matrix(as_matrix(op.matrix)),
      parts(as_head_rows(op.parts)),
      chunks(Divisor::of(
          static_cast<int>(ceil_div(op.parts.shape[2] * size_of(matrix.dtype), sizeof(ByteChunk))))),
      rows(matrix.rows),
      items(static_cast<int>(op.parts.shape[0]) * chunks.value),
      joins(op.joins),
      is_aligned(matrix.rows_aligned(sizeof(ByteChunk)) && parts.rows_aligned(sizeof(ByteChunk))) {
  for (std::size_t part = 0; part < op.edges.size(); ++part) {
    edges[part] = static_cast<int>(op.edges[part] * size_of(matrix.dtype));
    if (op.edges[part] < op.edges.back()) is_aligned &= edges[part] % sizeof(ByteChunk) == 0;
  }
}

template <>
struct OpTraits<SplitColumns> {
  static Device check(const SplitColumns& op) {
    constexpr std::int64_t kMaxColumns = 1 << 24;
    OverlapChecker check(SplitColumns::kName);
    (op.joins ? check.written("matrix", op.matrix) : check.read("matrix", op.matrix)).rank(2).matrix();
    const std::int64_t count = std::ssize(op.edges) - 1;
    check.require(count >= 1 && count <= SplitColumns::kMaxParts, "there must be 1 to {} parts, not {}",
                  SplitColumns::kMaxParts, count);
    (op.joins ? check.read("parts", op.parts) : check.written("parts", op.parts))
        .rank(3)
        .dtype(op.matrix.dtype);
    check.tensor("parts", op.parts).shape({count, op.matrix.shape[0], op.parts.shape[2]}).matrix();
    check.require(op.edges.front() >= 0 && op.edges.back() <= op.matrix.shape[1],
                  "the edges must lie within the matrix's {} columns", op.matrix.shape[1]);
    check.require(op.matrix.shape[1] <= kMaxColumns && op.parts.shape[2] <= kMaxColumns,
                  "rows may have at most {} columns", kMaxColumns);
    for (std::int64_t part = 0; part < count; ++part) {
      const std::int64_t run = op.edges[part + 1] - op.edges[part];
      check.require(run >= 0 && run <= op.parts.shape[2], "a part of {} columns cannot hold a run of {}",
                    op.parts.shape[2], run);
    }
    return check.finish();
  }
  static bool is_empty(const SplitColumns& op) { return op.parts.elements() == 0; }
  static void twin(const SplitColumns& op) { apply_by_item(SplitRule(op)); }
  static auto kernels() { return split_variants(); }
};

SAMEBITS_DEFINE_OP(SplitColumns);

}  // namespace samebits
