// One run of a decoder over parts of several sequences, as the host describes it and gets it back.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/page_pool.hpp"
#include "samebits/engine.hpp"

namespace samebits {

// The new tokens of one sequence.
struct Piece {
  std::vector<Token> tokens;
  // If the host has yet to see the first, the output of the pass before that draws it. Otherwise -1.
  std::int64_t drawn_by = -1;
  std::int64_t position = 0;    // Of the first.
  std::span<const Page> pages;  // The sequence's, which reach at least to the last.
  // An output is a row that gets logits and a draw. These are the last rows, and each has the token that must
  // follow it, or -1.
  std::vector<Token> outputs;
  const Sampling* sampling = nullptr;   // It is read only as the pass is launched.
  std::array<Token, 2> before{-1, -1};  // The tokens before the first, the nearest first.
  // See Batch.
  std::int32_t state = -1;
  std::int64_t settled_before = 0;
  std::int64_t settled_after = 0;

  std::int64_t continues = -1;  // For a draft head's guess: the row of its last pass to go on from.

  [[nodiscard]] std::int64_t end() const { return position + std::ssize(tokens); }
};

struct CacheCopy {
  enum class Of : std::uint8_t { state, page };

  Of of;
  std::int32_t from;
  std::int32_t to;
};

// To be made in order, before and after a step's pass.
struct CacheCopies {
  std::vector<CacheCopy> before;
  std::vector<CacheCopy> after;
};

struct Pass {
  std::vector<Piece> pieces;
  bool wants_logits = false;
  bool wants_experts = false;
  bool wants_blocks = false;
  std::int64_t draws_ahead = 1;  // How many positions past its row a drawn token lies.

  [[nodiscard]] std::int64_t rows() const {
    std::int64_t count = 0;
    for (const Piece& piece : pieces) count += std::ssize(piece.tokens);
    return count;
  }
};

// On the host, in the order of the pieces. What was not wanted has no columns.
struct PassResults {
  TensorView ids;       // [outputs] i32
  TensorView logprobs;  // [outputs, 2] f32
  // [outputs, k] i32 and f32. A row is valid as far as its request asked.
  TensorView top_ids;
  TensorView top_logprobs;
  TensorView experts;  // [rows, sparse layers * experts per token] i32
  TensorView blocks;   // [rows, indexed layers * blocks per token] i32
  TensorView trace;    // [rows, layers * the residual's width] f32

  // Those of one piece.
  [[nodiscard]] PassResults part(std::int64_t first_row, std::int64_t rows, std::int64_t first_output,
                                 std::int64_t outputs) const {
    return {ids.slice(0, first_output, outputs),     logprobs.slice(0, first_output, outputs),
            top_ids.slice(0, first_output, outputs), top_logprobs.slice(0, first_output, outputs),
            experts.slice(0, first_row, rows),       blocks.slice(0, first_row, rows),
            trace.slice(0, first_row, rows)};
  }
};

}  // namespace samebits
