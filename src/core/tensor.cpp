#include "samebits/tensor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/gpu.hpp"
#include "core/matrix.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

struct DTypeFacts {
  std::string_view name;
  std::size_t size;
};

const DTypeFacts& facts(DType dtype) {
  static constexpr std::array<DTypeFacts, 10> kInEnumOrder{{{"f32", 4},
                                                            {"bf16", 2},
                                                            {"f16", 2},
                                                            {"e4m3", 1},
                                                            {"e8m0", 1},
                                                            {"f64", 8},
                                                            {"u8", 1},
                                                            {"i16", 2},
                                                            {"i32", 4},
                                                            {"i64", 8}}};
  return kInEnumOrder.at(static_cast<std::size_t>(dtype));
}

}  // namespace

std::size_t size_of(DType dtype) { return facts(dtype).size; }
std::string_view to_string(DType dtype) { return facts(dtype).name; }

Dims::Dims(std::span<const std::int64_t> values) : rank_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) refuse("a tensor has at most {} axes, not {}", kMaxRank, values.size());
  std::ranges::copy(values, values_.begin());
}

std::int64_t Dims::product() const {
  std::int64_t total = 1;
  for (const std::int64_t value : *this) {
    if (__builtin_mul_overflow(total, value, &total)) refuse("shape {} is too large", to_string(*this));
  }
  return total;
}

std::string to_string(const Dims& dims) {
  return fmt::format("[{}]", fmt::join(dims.begin(), dims.end(), ", "));
}

TensorView TensorView::packed(const void* data, DType dtype, const Dims& shape, Device device) {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    refuse("shape {} has a negative size", to_string(shape));
  }
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride = Dims{stride, std::max<std::int64_t>(shape[axis], 1)}.product();
  }
  return {const_cast<void*>(data), dtype, device, shape, strides};
}

bool TensorView::is_packed() const {
  if (elements() == 0) return true;
  std::int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

std::size_t TensorView::span_bytes() const {
  if (elements() == 0) return 0;
  std::int64_t last = 0;
  for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return Dims{last + 1, static_cast<std::int64_t>(size_of(dtype))}.product();
}

TensorView TensorView::slice(int axis, std::int64_t first, std::int64_t count) const {
  if (axis < -rank() || axis >= rank() || first < 0 || count < 0 || count > shape[axis] - first) {
    refuse("cannot take {} indices from {} on axis {} of shape {}", count, first, axis, to_string(shape));
  }
  TensorView part = *this;
  part.shape[axis] = count;
  if (data != nullptr) part.data = as<std::byte>() + first * strides[axis] * size_of(dtype);
  return part;
}

TensorView TensorView::reshape(const Dims& new_shape) const {
  TensorView result = packed(data, dtype, new_shape, device);
  if (result.elements() != elements())
    refuse("cannot view shape {} as {}", to_string(shape), to_string(new_shape));
  if (is_packed()) return result;
  // From the inside out, deal each run of evenly spaced elements to the new axes.
  int old_axis = rank() - 1;
  std::int64_t run_length = 1;
  std::int64_t stride = 1;
  for (int axis = new_shape.rank() - 1; axis >= 0; --axis) {
    while (run_length % new_shape[axis] != 0) {
      if (run_length == 1) stride = strides[old_axis];
      if (shape[old_axis] != 1 && strides[old_axis] != stride * run_length) {
        refuse("shape {} with strides {} needs a copy to become {}", to_string(shape), to_string(strides),
               to_string(new_shape));
      }
      run_length *= shape[old_axis--];
    }
    result.strides[axis] = stride;
    stride *= new_shape[axis];
    run_length /= new_shape[axis];
  }
  return result;
}

Tensor::Tensor(DType dtype, const Dims& shape, Device device)
    : view_(TensorView::packed(nullptr, dtype, shape, device)), memory_(nullptr, Release{device}) {
  const std::size_t bytes = round_up(view_.span_bytes(), kAllocationAlignment);
  require_usable(device);
  if (bytes == 0) return;
  memory_.reset(device.is_cuda() ? gpu::allocate(device, bytes)
                                 : std::aligned_alloc(kAllocationAlignment, bytes));
  if (!memory_) throw Error(fmt::format("allocating {} bytes on cpu failed: out of memory", bytes));
  view_.data = memory_.get();
}

Tensor Tensor::copy_of(const TensorView& source, Device device) {
  Tensor result(source.dtype, source.shape, device);
  copy(source, result);
  synchronize(device);
  return result;
}

void Tensor::Release::operator()(void* data) const {
  device.is_cuda() ? gpu::release(data) : std::free(data);
}

void copy(const TensorView& source, const TensorView& target, Stream stream) {
  if (source.shape != target.shape || source.dtype != target.dtype) {
    refuse("cannot copy {} {} to {} {}", to_string(source.dtype), to_string(source.shape),
           to_string(target.dtype), to_string(target.shape));
  }
  if (source.elements() == 0) return;
  const bool packed = source.is_packed() && target.is_packed();
  if (!packed && !(is_matrix(source) && is_matrix(target)))
    refuse("copy needs evenly spaced, contiguous rows");
  const Matrix from = as_matrix(packed ? source.reshape({source.elements()}) : source);
  const Matrix to = as_matrix(packed ? target.reshape({target.elements()}) : target);
  if (source.device.is_cuda() || target.device.is_cuda()) {
    const Device gpu_side = target.device.is_cuda() ? target.device : source.device;
    gpu::copy_rows(gpu_side, from, to, stream);
    if (!source.device.is_cuda() || !target.device.is_cuda()) synchronize(gpu_side, stream);
    return;
  }
  for (std::int64_t row = 0; row < from.rows; ++row) {
    std::memcpy(to.row(row), from.row(row), from.columns * size_of(from.dtype));
  }
}

void fill_bytes(const TensorView& target, std::uint8_t value, Stream stream) {
  if (!target.is_packed()) refuse("fill_bytes needs a contiguous tensor");
  if (target.elements() == 0) return;
  if (target.device.is_cuda())
    return gpu::fill(target.device, target.data, target.span_bytes(), value, stream);
  std::memset(target.data, value, target.span_bytes());
}

}  // namespace samebits
