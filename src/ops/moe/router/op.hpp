// A checked Route, as the twin and the kernels see it.
#pragma once

#include <cstdint>
#include <span>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "samebits/router.hpp"

namespace samebits::router {

// Where one of a row's choices goes.
struct Slot {
  std::int32_t* id;
  float* weight;
  std::int32_t* token_expert_index;
  std::int32_t number;

  SAMEBITS_HD void store(int expert, float value) const {
    *id = expert;
    *weight = value;
    if (token_expert_index != nullptr) *token_expert_index = number;
  }
};

// What the caller left out is null.
struct Call {
  Matrix logits;
  Matrix weights;
  Matrix ids;
  Matrix token_expert_indices;
  Matrix hash_table;
  const std::int32_t* token_ids;
  const float* bias;
  const std::uint8_t* padding;
  int rows;
  int experts;
  int chosen;
  int groups;
  int top_groups;
  Divisor group_size;
  float scale;
  Scoring scoring;
  bool renormalize;

  [[nodiscard]] SAMEBITS_HD bool is_hashed() const { return token_ids != nullptr; }
  [[nodiscard]] SAMEBITS_HD bool closes_groups() const { return top_groups < groups; }
  // Whether scores are divided by a sum over all experts.
  [[nodiscard]] SAMEBITS_HD bool needs_row_sum() const {
    return scoring == Scoring::softmax && (!renormalize || bias != nullptr);
  }
  [[nodiscard]] SAMEBITS_HD std::uint8_t padding_flag(int row) const {
    return padding != nullptr ? padding[row] : 0;
  }

  // The row's entries of the hash table, or null if it has none.
  [[nodiscard]] SAMEBITS_HD const std::int32_t* hashed_ids(int row) const {
    const std::int32_t token = token_ids[row];
    return token >= 0 && token < hash_table.rows ? hash_table.row<const std::int32_t>(token) : nullptr;
  }
  [[nodiscard]] SAMEBITS_HD int expert_or_none(int id) const { return id >= 0 && id < experts ? id : -1; }

  [[nodiscard]] SAMEBITS_HD Slot slot(int row, int index) const {
    const Matrix& numbers = token_expert_indices;
    return {ids.row<std::int32_t>(row) + index, weights.row<float>(row) + index,
            numbers.data != nullptr ? numbers.row<std::int32_t>(row) + index : nullptr,
            static_cast<std::int32_t>(std::int64_t{index} * rows + row)};
  }
};

inline Call call_of(const Route& op) {
  const auto experts = static_cast<int>(op.logits.shape[1]);
  return {.logits = as_matrix(op.logits),
          .weights = as_matrix(op.weights),
          .ids = as_matrix(op.ids),
          .token_expert_indices = op.token_expert_indices ? as_matrix(*op.token_expert_indices) : Matrix{},
          .hash_table = op.hash ? as_matrix(op.hash->table) : Matrix{},
          .token_ids = op.hash ? op.hash->token_ids.as<std::int32_t>() : nullptr,
          .bias = op.bias ? op.bias->as<float>() : nullptr,
          .padding = op.padding ? op.padding->as<std::uint8_t>() : nullptr,
          .rows = static_cast<int>(op.logits.shape[0]),
          .experts = experts,
          .chosen = static_cast<int>(op.ids.shape[1]),
          .groups = op.groups,
          .top_groups = op.top_groups,
          .group_size = Divisor::of(experts / op.groups),
          .scale = op.scale,
          .scoring = op.scoring,
          .renormalize = op.renormalize};
}

void run_twin(const Route& op);
std::span<const Variant<Route>> kernels();
// Whether softmax_kernel.cuh can take it.
bool is_plain_softmax(const Route& op);

}  // namespace samebits::router
