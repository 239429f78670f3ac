#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "checkpoint/matrix_layout.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// A matrix, or a stack of them, with the scales that it has if it is e4m3.
struct ScaledWeight {
  TensorView weight;
  std::optional<TensorView> scale;

  static ScaledWeight of(const StoredMatrix& stored);
  // Of each matrix. With scales, `first` must start a block.
  [[nodiscard]] ScaledWeight rows(std::int64_t first, std::int64_t count) const;
  // One matrix of a stack.
  [[nodiscard]] ScaledWeight at(std::int64_t index) const;
};

// Is told of each part of a source that has been read, and will not be needed again.
using OnRead = std::function<void(const TensorView&)>;

// Whether two matrices, at any address on any device, have the same dtype, shape and bytes.
bool same_content(const TensorView& one, const TensorView& other, const OnRead& on_read);

// Writes matrices into a model's memory, a band of rows at a time, so that no whole matrix is held twice.
class WeightWriter {
 public:
  WeightWriter(Device device, bool ue8m0, OnRead on_read);

  // Takes all the memory that write() will need for these.
  void reserve(const TensorView& source, const TensorView& target, DType plain);
  // Copies, rounds or quantizes. The source is at any address on the CPU, or on the writer's device. One that
  // is quantized is first rounded to `plain`, as a checkpoint would hold it.
  void write(const ScaledWeight& source, const ScaledWeight& target, DType plain);

 private:
  [[nodiscard]] bool is_in_reach(const TensorView& source) const;
  void convert(TensorView band, const ScaledWeight& target, DType plain) const;

  Device device_;
  bool ue8m0_;
  OnRead on_read_;
  // These serve every matrix in turn: a model may have tens of thousands.
  Tensor staged_;
  Tensor rounded_;
  Tensor row_numbers_;
};

}  // namespace samebits
