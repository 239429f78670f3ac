#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/portable.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// Owns memory on one device, and hands it out as views.
class Storage {
 public:
  // Rows that start on such boundaries can be loaded by TMA, with no copy to a workspace.
  static constexpr std::int64_t kRowAlignment = 16;

  explicit Storage(Device device) : device_(device) {}

  static std::int64_t aligned_columns(DType dtype, std::int64_t columns) {
    return round_up(columns, kRowAlignment / size_of(dtype));
  }

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const Tensor& tensor : tensors_) total += tensor.view().span_bytes();
    return total;
  }
  TensorView packed(DType dtype, const Dims& shape) { return tensors_.emplace_back(dtype, shape, device_); }
  TensorView aligned_rows(DType dtype, std::int64_t rows, std::int64_t columns) {
    return packed(dtype, {rows, aligned_columns(dtype, columns)}).slice(1, 0, columns);
  }

 private:
  Device device_;
  std::vector<Tensor> tensors_;
};

}  // namespace samebits
