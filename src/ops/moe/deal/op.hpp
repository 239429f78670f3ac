#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/matrix.hpp"
#include "core/variant.hpp"

namespace samebits {

// Finds the rank that holds each route's expert. Ranks hold consecutive experts, and the first ones hold one
// more. A token has S slots: k times the pieces of an expert. An id outside [0, experts) gives -1 throughout.
struct DealRoutes {
  static constexpr std::string_view kName = "deal_routes";

  TensorView ids;      // [T, k] i32
  TensorView weights;  // [T, k] f32
  TensorView own_ids;  // [T, k] i32, written: counted from this rank's first expert, or -1 for another's
  // Both [T, S] and written, as MoeCombine takes them for routes that lie as [ranks, T, S].
  TensorView rows;
  TensorView slot_weights;
  int experts = 0;
  int ranks = 1;
  int rank = 0;
};

namespace moe {

struct DealRule {
  explicit DealRule(const DealRoutes& op)
      : ids(as_matrix(op.ids)),
        weights(as_matrix(op.weights)),
        own_ids(as_matrix(op.own_ids)),
        slot_rows(as_matrix(op.rows)),
        slot_weights(as_matrix(op.slot_weights)),
        rows(ids.rows),
        items(static_cast<int>(ids.columns)),
        pieces(static_cast<int>(slot_rows.columns / ids.columns)),
        experts(op.experts),
        each(op.experts / op.ranks),
        larger(op.experts % op.ranks),
        rank(op.rank) {}

  SAMEBITS_HD void operator()(int row, int route) const {
    const int id = ids.row<const int>(row)[route];
    int holder = -1;
    if (id >= 0 && id < experts) holder = id < larger * (each + 1) ? id / (each + 1) : (id - larger) / each;
    own_ids.row<int>(row)[route] = holder == rank ? id - rank * each - (rank < larger ? rank : larger) : -1;
    for (int slot = route * pieces; slot < (route + 1) * pieces; ++slot) {
      slot_rows.row<int>(row)[slot] =
          holder < 0 ? -1 : (holder * static_cast<int>(rows) + row) * items * pieces + slot;
      slot_weights.row<float>(row)[slot] = weights.row<const float>(row)[route];
    }
  }

  Matrix ids;
  Matrix weights;
  Matrix own_ids;
  Matrix slot_rows;
  Matrix slot_weights;
  std::int64_t rows;
  int items;
  int pieces;
  int experts;
  int each;
  int larger;  // How many ranks hold one more.
  int rank;
};

std::span<const Variant<DealRoutes>> deal_variants();

}  // namespace moe
}  // namespace samebits
