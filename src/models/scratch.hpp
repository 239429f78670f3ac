#pragma once

#include <cstddef>
#include <cstdint>

#include "models/storage.hpp"

namespace samebits {

// Deals out one block of memory as the buffers of a sublayer, a row for each token. Nothing in them outlives
// the sublayer, so each starts from its own copy, and all share the block.
class Scratch {
 public:
  // Without memory, it only counts.
  explicit Scratch(std::int64_t rows, const TensorView& memory = {}) : rows_(rows), memory_(memory) {}

  // [rows, columns], with aligned rows.
  TensorView take(DType dtype, std::int64_t columns) {
    TensorView buffer = next(dtype, {rows_, Storage::aligned_columns(dtype, columns)});
    buffer.shape[1] = columns;
    return buffer;
  }
  TensorView take_vector(DType dtype) { return next(dtype, {rows_}); }

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  TensorView next(DType dtype, const Dims& shape) {
    constexpr std::int64_t kAlignment = 256;
    std::byte* const start = memory_.data == nullptr ? nullptr : memory_.as<std::byte>() + bytes_;
    bytes_ += round_up(shape.product() * static_cast<std::int64_t>(size_of(dtype)), kAlignment);
    return TensorView::packed(start, dtype, shape, memory_.device);
  }

  std::int64_t rows_;
  TensorView memory_;
  std::int64_t bytes_ = 0;
};

// Columns from `first` of [rows, any], as [rows, heads, size].
inline TensorView heads_of(const TensorView& buffer, std::int64_t first, std::int64_t heads,
                           std::int64_t size) {
  return buffer.slice(1, first, heads * size).reshape({buffer.shape[0], heads, size});
}

}  // namespace samebits
