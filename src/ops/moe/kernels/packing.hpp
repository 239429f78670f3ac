// Routes grouped by expert, on the GPU. An expert's routes take consecutive rows, without padding, and are
// cut into blocks of a tile's height. Their order within an expert may vary, which no row's arithmetic can
// see.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "core/workspace.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/moe/call.hpp"

namespace samebits::moe {

using gemm::RowBlock;  // Its group is the expert.

struct alignas(16) RoutePlace {
  int expert;  // -1 if the route is skipped, and then the rest means nothing.
  int row;
  int rank;  // Among the expert's rows.
};

struct Packing {
  Divisor block_rows;
  int* block_count;
  RowBlock* blocks;    // By ascending expert.
  RoutePlace* places;  // By route.
  // Lets the blocks come roughly by falling height instead. An expert's full blocks stay together.
  bool tallest_first = false;
  // Both or neither, for a product that gathers: each packed row's token, and block_count + 1 zeros.
  int* sources = nullptr;
  int* counters = nullptr;

  // Every block has a route, and only an expert's last is not full.
  static int max_blocks(const Call& call, int block_rows) {
    const int used = std::min(call.experts(), call.routes());
    return used + (call.routes() - used) / block_rows;
  }

  // Takes the same room for any height.
  static Packing in(WorkspaceCursor& workspace, const Call& call, int block_rows) {
    constexpr int kMinBlockRows = 8;
    return {Divisor::of(block_rows), workspace.take<int>(1),
            workspace.take<RowBlock>(max_blocks(call, kMinBlockRows)),
            workspace.take<RoutePlace>(call.routes())};
  }
};

// For one part of a call. It lets the next kernel start only once all earlier ones have finished.
void launch_packing(const Call& call, const Packing& packing, Stream stream);

// Adds each token's routes from `fc2`, which has an f32 or bf16 row for each packed row, on 16-byte
// boundaries and readable in whole vectors. It also writes the capture of FC2.
void launch_combine(const Call& call, const Packing& packing, const Matrix& fc2, Stream stream);

}  // namespace samebits::moe
