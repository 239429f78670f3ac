#pragma once

#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// out[t] = table[ids[t]], converted: token embeddings, or any gather of rows.
// A negative id marks padding and gives a row of zeros. An id past the table gives a row of NaN.
// The rows of table and out may have any even spacing.
struct Embedding {
  static constexpr std::string_view kName = "embedding";

  TensorView ids;    // [...] i32, contiguous
  TensorView table;  // [rows, D] f32, bf16 or f16
  TensorView out;    // [..., D] f32, bf16 or f16, written
};

}  // namespace samebits
