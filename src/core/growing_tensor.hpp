#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "samebits/tensor.hpp"

namespace samebits {

// A packed tensor that takes memory only for the rows, along axis 0, that it has been asked for. Growing
// keeps its content and copies nothing.
class GrowingTensor {
 public:
  // What a GPU's driver may round a size up by.
  static constexpr std::size_t kGpuPageBytes = 2 << 20;

  // It starts without rows.
  GrowingTensor(DType dtype, const Dims& largest, Device device);

  // Nothing may be using the rows that it drops. If it throws, nothing has changed.
  void resize(std::int64_t rows);
  void grow_to(std::int64_t rows) {
    if (rows > rows_) resize(rows);
  }

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::size_t bytes() const { return rows_ * row_bytes_; }
  // On a GPU it has the largest shape and never moves, so a graph that uses it stays valid. Touching a row
  // from rows() on is a fault. On the CPU it has rows() rows, and is valid until the next resize.
  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  struct Mapping {
    std::shared_ptr<void> memory;
    std::size_t first;  // Bytes from the start of the tensor.
    std::size_t end;
  };

  void resize_on_cpu(std::int64_t rows);
  void resize_on_gpu(std::int64_t rows);

  TensorView view_;
  std::size_t row_bytes_;
  std::int64_t rows_ = 0;
  std::shared_ptr<void> addresses_;  // On the CPU they are also the memory.
  std::vector<Mapping> mappings_;
};

}  // namespace samebits
