#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// A view flattened to evenly spaced, contiguous rows. Small enough to pass to a kernel.
struct Matrix {
  std::byte* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_bytes = 0;  // From the start of one row to the next.
  DType dtype = DType::f32;

  template <class T = std::byte>
  [[nodiscard]] SAMEBITS_HD T* row(std::int64_t index) const {
    return reinterpret_cast<T*>(data + index * row_bytes);
  }
  [[nodiscard]] SAMEBITS_HD bool rows_aligned(std::size_t bytes) const {
    return reinterpret_cast<std::uintptr_t>(data) % bytes == 0 && (rows <= 1 || row_bytes % bytes == 0);
  }
};

// Whether the last axis is contiguous, and the axes before it amount to a single stride.
bool is_matrix(const TensorView& view);

// Needs is_matrix(view).
Matrix as_matrix(const TensorView& view);

}  // namespace samebits
