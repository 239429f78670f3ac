#pragma once

#include <cstdint>
#include <vector>

#include "samebits/token_lists.hpp"

namespace samebits {

// A run of a batch's requests, as PagedAttention takes it.
struct RequestGroup {
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  TensorView qo_indptr;  // From first_row.
  TensorView kv_indptr;
  TensorView kv_last_page_len;
  std::int64_t max_kv_length = 0;
};

// The new tokens of one or more sequences, as i32 arrays on the model's device. See PagedAttention. Padding
// rows and requests have -1 in every array but the two of offsets.
struct Batch {
  // For each row.
  TensorView ids;
  TensorView positions;
  TensorView slots;
  TensorView requests;

  TensorView qo_indptr;
  TensorView kv_indptr;
  TensorView kv_indices;
  TensorView kv_last_page_len;
  std::int64_t max_kv_length = 0;
  // The same requests: those that decode, and then the others. Each group can take its own best schedule.
  std::vector<RequestGroup> groups;
  // False if a request's prefix has a page that another request fills in this very batch.
  bool constant_past = false;
  // Ranks divide the pages, and each of these lies on rank_for_page().
  bool has_whole_segments = false;

  // For each request: which recurrent state is its own, how many tokens that has taken in, and how many it is
  // to have taken in afterwards. Later ones are drafts, which may be taken back.
  TensorView states;
  TensorView settled_before;
  TensorView settled_after;

  [[nodiscard]] RowPlaces places() const { return {positions, requests, kv_indptr, kv_indices}; }
};

}  // namespace samebits
