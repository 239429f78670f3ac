// Rotary position embedding.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// The "llama3" rope_type of a transformers config.
struct Llama3Scaling {
  double factor = 8;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  std::int64_t original_positions = 8192;  // original_max_position_embeddings
};

// The "yarn" rope_type of a transformers config.
struct YarnScaling {
  double factor = 1;
  std::int64_t original_positions = 0;  // original_max_position_embeddings
  double beta_fast = 32;
  double beta_slow = 1;
  double attention_factor = 0;  // It multiplies the table. Zero means 1 + 0.1 ln(factor).
};

struct RopeConfig {
  std::int64_t positions = 0;    // At most 2^24.
  std::int64_t rotary_size = 0;  // Even.
  double theta = 10000;
  std::optional<Llama3Scaling> llama3;
  std::optional<YarnScaling> yarn;  // Not with llama3.
};

// An f32 [positions, rotary_size] tensor on the CPU: each row is its cosines, then its sines. A row's bits
// depend neither on the number of rows nor on the C library.
Tensor make_rope_table(const RopeConfig& config);

// Rotates columns i and i + rotary_size / 2 of every head as a pair, and copies the columns past rotary_size.
// A negative position marks padding, which is copied unrotated. A position past the table gives NaN in the
// rotated columns.
// The last axis must be contiguous; tokens and heads may have any spacing. An output may be its input itself.
struct Rope {
  static constexpr std::string_view kName = "rope";

  TensorView q;          // [tokens, q_heads, head_size] f32, bf16 or f16
  TensorView k;          // [tokens, k_heads, head_size], the dtype of q; k_heads may be 0
  TensorView positions;  // [tokens] i32
  TensorView table;      // [any, rotary_size] f32, from make_rope_table(); rotary_size <= head_size
  TensorView q_out;      // The shape of q; f32, bf16 or f16, written
  TensorView k_out;      // The shape of k, the dtype of q_out, written
};

}  // namespace samebits
