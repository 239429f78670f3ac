#include "checkpoint/stored_tensor.hpp"

#include <cstring>
#include <span>
#include <utility>

#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"

namespace samebits {
namespace {

Dims without_first(const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); }

TensorView index_of(const TensorView& view, std::int64_t index) {
  TensorView part = view.slice(0, index, 1);
  part.shape = without_first(view.shape);
  part.strides = without_first(view.strides);
  return part;
}

}  // namespace

StoredTensor::StoredTensor(std::shared_ptr<const File> file, std::int64_t offset, DType dtype,
                           const Dims& shape)
    : view_(TensorView::packed(nullptr, dtype, shape)), file_(std::move(file)), offset_(offset) {}

StoredTensor::StoredTensor(Tensor tensor)
    : view_(tensor.view()), owned_(std::make_shared<const Tensor>(std::move(tensor))) {}

StoredTensor StoredTensor::slice(int axis, std::int64_t first, std::int64_t count) const {
  StoredTensor part = *this;
  part.view_ = view_.slice(axis, first, count);
  part.offset_ += first * view_.strides[axis] * static_cast<std::int64_t>(size_of(dtype()));
  return part;
}

StoredTensor StoredTensor::reshape(const Dims& shape) const {
  StoredTensor same = *this;
  same.view_ = view_.reshape(shape);
  return same;
}

StoredTensor StoredTensor::at(std::int64_t index) const {
  StoredTensor part = slice(0, index, 1);
  part.view_ = index_of(view_, index);
  return part;
}

StoredTensor StoredTensor::as_bytes() const {
  StoredTensor same = *this;
  same.view_ = TensorView::packed(view_.data, DType::u8, {static_cast<std::int64_t>(bytes())}, view_.device);
  return same;
}

void StoredTensor::read(const TensorView& target) const {
  if (!file_) return copy(view_, target);
  read_from_file(target);
  file_->refuse_changed();
}

void StoredTensor::read_from_file(const TensorView& target) const {
  if (!view_.is_packed() || !target.is_packed()) {
    for (std::int64_t index = 0; index < shape()[0]; ++index)
      at(index).read_from_file(index_of(target, index));
    return;
  }
  constexpr std::int64_t kPieceBytes = 1 << 20;
  parallel_for(static_cast<std::int64_t>(bytes()), kPieceBytes, [&](std::int64_t first, std::int64_t end) {
    file_->read_unchecked(offset_ + first, {target.as<std::byte>() + first, target.as<std::byte>() + end});
  });
}

Tensor StoredTensor::read() const {
  Tensor result(dtype(), shape());
  read(result);
  return result;
}

Tensor StoredTensor::read_as(DType wanted) const {
  Tensor stored = read();
  if (dtype() == wanted) return stored;
  constexpr std::int64_t kPieceElements = 1 << 16;
  Tensor result(wanted, shape());
  parallel_for(view_.elements(), kPieceElements, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i)
      store_float(result.view().data, wanted, i, load_float(stored.view().data, dtype(), i));
  });
  return result;
}

void StoredTensor::read_row_unchecked(std::int64_t row, std::byte* out) const {
  const std::int64_t row_bytes = shape()[1] * static_cast<std::int64_t>(size_of(dtype()));
  if (file_) return file_->read_unchecked(offset_ + row * row_bytes, {out, out + row_bytes});
  std::memcpy(out, view_.as<std::byte>() + row * row_bytes, row_bytes);
}

StoredTensors stored_in(const std::map<std::string, TensorView, std::less<>>& memory) {
  StoredTensors tensors;
  for (const auto& [name, view] : memory) tensors.emplace_hint(tensors.end(), name, view);
  return tensors;
}

}  // namespace samebits
