// A checked IndexPrepare as the twin and the kernel see it.
#pragma once

#include <span>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "numerics/formats.hpp"
#include "ops/indexer/batch.hpp"

namespace samebits::indexer {

// What the output of a padding or invalid row is filled with.
SAMEBITS_HD float filler(int context) { return context == kPaddingRow ? 0.0F : float_from_bits(kNanF32); }

// A request's valid rows: positions [first, end).
struct NewTokens {
  SAMEBITS_HD NewTokens(const Batch& batch, const Run& request)
      : first(request.context > 0 ? request.context - 1 : 0),
        end(batch.reach(request)),
        row_of_zero(request.first_row - (request.context - 1)) {}

  int first;
  int end;
  int row_of_zero;  // Position p is in row row_of_zero + p.
};

struct PrepareCall {
  explicit PrepareCall(const IndexPrepare& op)
      : batch(op, op.rope_table.shape[0]),
        q(as_head_rows(op.q)),
        q_out(as_head_rows(op.q_out)),
        raw_keys(as_head_rows(op.raw_keys)),
        k(as_matrix(op.k)),
        q_weight(as_matrix(op.q_weight)),
        k_weight(as_matrix(op.k_weight)),
        rope_table(as_matrix(op.rope_table)),
        ring_ids(op.ring_ids.as<int>()),
        ring_size(Divisor::of(static_cast<int>(op.raw_keys.shape[1]))),
        rings(static_cast<int>(op.raw_keys.shape[0])),
        epsilon(op.epsilon) {}

  [[nodiscard]] SAMEBITS_HD bool has_ring(int ring) const { return ring >= 0 && ring < rings; }
  [[nodiscard]] SAMEBITS_HD std::byte* kept_key(int ring, int position) const {
    return raw_keys.row(ring, position - ring_size.divide(position) * ring_size.value);
  }
  // The first of the new tokens that its ring has room for.
  [[nodiscard]] SAMEBITS_HD int first_kept(const NewTokens& tokens) const {
    return tokens.end - tokens.first > ring_size.value ? tokens.end - ring_size.value : tokens.first;
  }
  // Null if it is in a ring that does not exist.
  [[nodiscard]] SAMEBITS_HD const std::byte* raw_key(const NewTokens& tokens, int ring, int position) const {
    if (position >= tokens.first) return k.row(tokens.row_of_zero + position);
    return has_ring(ring) ? kept_key(ring, position) : nullptr;
  }

  Batch batch;
  HeadRows q;
  HeadRows q_out;
  HeadRows raw_keys;
  Matrix k;
  Matrix q_weight;
  Matrix k_weight;
  Matrix rope_table;
  const int* ring_ids;
  Divisor ring_size;
  int rings;
  float epsilon;
};

void prepare_twin(const PrepareCall& call);
std::span<const Variant<IndexPrepare>> prepare_kernels();

}  // namespace samebits::indexer
