#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "checkpoint/file.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// A tensor, or a part of one, that is yet to be read: from a file, or from memory at any address on any
// device.
class StoredTensor {
 public:
  StoredTensor() = default;
  StoredTensor(std::shared_ptr<const File> file, std::int64_t offset, DType dtype, const Dims& shape);
  // The memory must outlive it.
  explicit StoredTensor(const TensorView& memory) : view_(memory) {}
  explicit StoredTensor(Tensor tensor);

  [[nodiscard]] DType dtype() const { return view_.dtype; }
  [[nodiscard]] const Dims& shape() const { return view_.shape; }
  [[nodiscard]] std::size_t bytes() const { return view_.elements() * size_of(view_.dtype); }
  // Exactly one of these is null.
  [[nodiscard]] const File* file() const { return file_.get(); }
  [[nodiscard]] const TensorView* memory() const { return file_ ? nullptr : &view_; }

  [[nodiscard]] StoredTensor slice(int axis, std::int64_t first, std::int64_t count) const;
  [[nodiscard]] StoredTensor reshape(const Dims& shape) const;
  // One index of the first axis, without that axis.
  [[nodiscard]] StoredTensor at(std::int64_t index) const;
  // A packed tensor's bytes, as a vector of u8.
  [[nodiscard]] StoredTensor as_bytes() const;

  // Into a view of its shape and dtype. From a file, that must be on the CPU.
  void read(const TensorView& target) const;
  // A packed copy on the CPU.
  [[nodiscard]] Tensor read() const;
  // The same for floats, rounded to `dtype`.
  [[nodiscard]] Tensor read_as(DType wanted) const;
  // One row of a packed matrix on the host, with as little work as may be. See File::read_unchecked.
  void read_row_unchecked(std::int64_t row, std::byte* out) const;

 private:
  void read_from_file(const TensorView& target) const;

  TensorView view_;  // In a file, it has no address.
  std::shared_ptr<const File> file_;
  std::int64_t offset_ = 0;
  std::shared_ptr<const Tensor> owned_;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// The memory must outlive the result.
StoredTensors stored_in(const std::map<std::string, TensorView, std::less<>>& memory);

}  // namespace samebits
