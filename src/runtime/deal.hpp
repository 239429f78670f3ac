#pragma once

#include <cstdint>
#include <functional>

#include "runtime/collectives.hpp"
#include "samebits/moe.hpp"

namespace samebits {

// One call of experts that ranks hold whole. A route's row is computed where its expert is. Each rank then
// gets some columns of every row, and adds them in the order that one rank would.
struct Deal {
  // The columns that each rank adds. They are the shared expert's own, if it has more than a block.
  static Shares cuts_of(std::int64_t hidden, int ranks);
  // Of `padded`.
  static std::int64_t padded_columns(Share cut);

  int experts;
  // Room for T tokens of S slots, as DealRoutes has them.
  TensorView own_ids;
  TensorView rows;
  TensorView weights;
  TensorView routes;  // [T, S, H] f32, packed
  TensorView padded;  // [T, padded_columns()] f32: for the sums and the shared expert, if the cut is ragged.

  // compute_routes() writes the rows of `routes` that have an expert in `own_ids`. `tokens.x` is not read.
  void run(Collectives& ranks, const MoeTokens& tokens, const std::function<void()>& compute_routes) const;
};

}  // namespace samebits
