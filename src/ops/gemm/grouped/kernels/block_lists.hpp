// Kernels that cut the groups of the public grouped GEMMs into blocks of rows. The list's order may vary,
// which no row's arithmetic can see.
#pragma once

#include "core/workspace.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"

namespace samebits::grouped {

struct ListBuffers {
  RowBlock* blocks;
  int* count;
  int* claimed;

  static ListBuffers in(WorkspaceCursor& workspace, std::int64_t max_blocks) {
    return {workspace.take<RowBlock>(max_blocks), workspace.take<int>(1), workspace.take<int>(1)};
  }
};

// Each run of equal ids within [0, groups) gets blocks of its own: at most one for each row.
void list_runs(const int* ids, int rows, int groups, int block_rows, const ListBuffers& list, Stream stream);

// Group g has the first counts[g] of the `group_rows` rows from g * group_rows on.
void list_counted(const int* counts, int groups, int group_rows, int block_rows, const ListBuffers& list,
                  Stream stream);

}  // namespace samebits::grouped
