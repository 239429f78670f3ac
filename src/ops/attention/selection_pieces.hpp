// How an indexer selects in bounded memory: it scores a piece of the rows, takes their top k, and reuses the
// memory for the next piece.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "core/overlap_checker.hpp"
#include "samebits/top_k.hpp"

namespace samebits::attention {

class SelectionPieces {
 public:
  // Fills the scores and the lengths of the rows from `first`, on their device.
  using Score = std::function<void(const TensorView& scores, const TensorView& lengths, std::int64_t first)>;

  // `indices` is the output, and a row has up to `columns` scores.
  SelectionPieces(const TensorView& indices, std::int64_t columns);

  // On a GPU: a piece's buffers, and then what TopK needs.
  [[nodiscard]] std::size_t workspace_bytes() const;
  void select(const Score& score, const Launch& launch) const;

 private:
  struct Buffers {
    float* scores;
    int* lengths;
    std::size_t bytes;
  };

  [[nodiscard]] Buffers buffers(std::byte* memory) const;
  [[nodiscard]] TopK selection(std::byte* memory, std::int64_t first) const;

  TensorView indices_;
  std::int64_t columns_;
  std::int64_t pitch_;  // Rows start on cache lines.
  std::int64_t rows_;
};

void check_selection(OverlapChecker& check, std::string_view name, const TensorView& indices,
                     std::int64_t rows);

}  // namespace samebits::attention
