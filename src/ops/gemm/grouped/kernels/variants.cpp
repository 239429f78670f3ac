// The public grouped GEMMs on a GPU: one launch lists the blocks of rows, and one multiplies them.
#include "ops/gemm/grouped/op.hpp"

#if SAMEBITS_HAS_CUDA
#include "ops/gemm/grouped/kernels/block_lists.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"

namespace samebits::grouped {
namespace {

// Any ids may come, so each row may be a block of its own.
int max_blocks(const Fp8GroupedGemm& op, int /*block_rows*/) { return static_cast<int>(op.a.shape[0]); }

int max_blocks(const Fp8MaskedGemm& op, int block_rows) {
  return static_cast<int>(op.a.shape[0] * ceil_div(op.a.shape[1], block_rows));
}

// With room for the lowest blocks of any schedule.
template <class Op>
ListBuffers list_in(WorkspaceCursor& workspace, const Op& op) {
  return ListBuffers::in(workspace, max_blocks(op, kMmaTiles.front().max_rows));
}

template <class Op>
std::size_t workspace_bytes(const Op& op) {
  WorkspaceCursor workspace;
  list_in(workspace, op);
  return workspace.bytes();
}

template <class Op>
void launch_grouped(const Op& op, const Schedule& schedule, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace.data());
  const ListBuffers list = list_in(workspace, op);
  const auto groups = static_cast<int>(op.b.shape[0]);
  const auto rows = static_cast<int>(op.a.shape[-2]);
  const int block_rows = schedule.block_rows(rows);
  if constexpr (std::is_same_v<Op, Fp8GroupedGemm>) {
    list_runs(op.group_ids.template as<int>(), rows, groups, block_rows, list, launch.stream);
  } else {
    list_counted(op.counts.template as<int>(), groups, rows, block_rows, list, launch.stream);
  }
  const Projection projection{
      .weight = gemm::as_stack(op.b), .scale = gemm::as_stack(op.b_scale), .out = as_matrix(op.out)};
  launch_product(
      {.a = as_matrix(op.a),
       .a_scale = as_matrix(op.a_scale),
       .projections = {&projection, 1},
       .groups = groups,
       .list = {list.blocks, list.count, max_blocks(op, block_rows), block_rows, list.claimed, false}},
      schedule, launch);
}

}  // namespace

std::span<const Variant<Fp8GroupedGemm>> contiguous_variants() {
  return variants_of<Fp8GroupedGemm, launch_grouped>(workspace_bytes);
}

std::span<const Variant<Fp8MaskedGemm>> masked_variants() {
  return variants_of<Fp8MaskedGemm, launch_grouped>(workspace_bytes);
}

}  // namespace samebits::grouped
#endif
