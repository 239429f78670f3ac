// The arrays that describe a pass to the ops. They lie in one block, which one copy brings to the device, at
// places that depend on the pass's shape alone: a graph for that shape finds them again.
#pragma once

#include <compare>
#include <cstdint>

#include "engine/pass.hpp"
#include "runtime/batch.hpp"
#include "samebits/sampling.hpp"

namespace samebits {

// At least what the pass needs. The rest is padding.
struct PassShape {
  std::int64_t rows = 0;
  std::int64_t pieces = 0;
  std::int64_t outputs = 0;
  std::int64_t context = 0;
  bool gathers = false;  // Not every row is an output.
  // See Batch.
  bool constant_past = true;
  bool has_whole_segments = false;
  // Zero unless the pass starts with pieces that decode, and goes on with longer ones.
  std::int64_t decoding_pieces = 0;
  std::int64_t decoding_rows = 0;
  std::int64_t decoding_context = 0;
  std::int64_t prefill_context = 0;

  // The pages are divided among `ranks`.
  static PassShape of(const Pass& pass, std::int64_t page_size, int ranks = 1);
  friend auto operator<=>(const PassShape&, const PassShape&) = default;
};

struct PassArrays {
  // `block` is i32. The page lists take all that the other arrays leave.
  PassArrays(const TensorView& block, const PassShape& shape);

  static std::int64_t words_before_pages(const PassShape& shape) {
    return 4 * shape.rows + 8 * shape.pieces + 3 + 8 * shape.outputs;
  }

  // For a block on the host. Returns how many of its words now count.
  [[nodiscard]] std::int64_t write(const Pass& pass, std::int64_t page_size) const;

  Batch batch;
  TensorView output_rows;
  TensorView continued_rows;
  Sample sample;  // Its settings.
};

}  // namespace samebits
