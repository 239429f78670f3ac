// An n-gram table as exllamav3 quantizes it. See docs/models.md.
#pragma once

#include <cstdint>

#include "samebits/ngram.hpp"

namespace samebits {

class TrellisTable {
 public:
  // A scale, and then `width` codes.
  static constexpr std::int64_t row_words(std::int64_t width, std::int64_t bits) {
    return 1 + width * bits / 16;
  }

  // `rows` have row_words() words, for 1 to 8 bits, and `bias` is f32 [heads, width], where width is a
  // multiple of 16.
  TrellisTable(NgramScheme scheme, NgramTable::Rows rows, Tensor bias);

  // As in NgramTable.
  void look_up(const TensorView& contexts, const TensorView& out) const;

 private:
  NgramTable coded_;  // It gathers the rows, as if their words were f16.
  Tensor bias_;
};

}  // namespace samebits
