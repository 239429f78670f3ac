#include "formats/writer.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/check.hpp"
#include "core/portable.hpp"
#include "samebits/embedding.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kBandElements = std::int64_t{1} << 23;
constexpr std::int64_t kMaxBandRows = std::int64_t{1} << 14;

std::int64_t band_rows(const Dims& matrix) {
  const std::int64_t rows = round_up(std::max<std::int64_t>(kBandElements / matrix[1], 1), Writer::kBandUnit);
  return std::min({rows, kMaxBandRows, matrix[0]});
}

template <class Body>
void for_each_band(const Dims& matrix, const Body& body) {
  if (matrix.product() == 0) return;
  const std::int64_t rows = band_rows(matrix);
  for (std::int64_t first = 0; first < matrix[0]; first += rows)
    body(first, std::min(rows, matrix[0] - first));
}

void grow(Tensor& buffer, std::size_t bytes, Device device) {
  if (buffer.view().data != nullptr && buffer.view().span_bytes() >= bytes) return;
  buffer = Tensor(DType::u8, {static_cast<std::int64_t>(bytes)}, device);
}

bool is_float(DType dtype) { return std::ranges::count(kFloatTypes, dtype) > 0; }

bool only_copies(const Write& write) { return !write.encode && write.source.dtype() == write.target.dtype; }

bool is_aligned_on(const TensorView& view, Device device) {
  return view.device == device && reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0;
}

}  // namespace

bool same_values(const StoredTensor& one, const StoredTensor& other, DType dtype) {
  const bool rounds = one.dtype() != other.dtype();
  if (one.shape() != other.shape() || (rounds && !(is_float(one.dtype()) && is_float(other.dtype()))))
    return false;
  const TensorView* ours = one.memory();
  const TensorView* theirs = other.memory();
  if (!rounds && ours != nullptr && theirs != nullptr && ours->data == theirs->data &&
      ours->device == theirs->device && ours->strides == theirs->strides) {
    return true;
  }
  bool same = true;
  for_each_band(one.shape(), [&](std::int64_t first, std::int64_t count) {
    if (!same) return;
    const Tensor band = one.slice(0, first, count).read_as(rounds ? dtype : one.dtype());
    const Tensor other_band = other.slice(0, first, count).read_as(band.view().dtype);
    same = std::memcmp(band.view().data, other_band.view().data, band.view().span_bytes()) == 0;
  });
  return same;
}

void Writer::reserve(const Write& write) {
  const StoredTensor& source = write.source;
  if (source.bytes() == 0 || (only_copies(write) && !device_.is_cuda())) return;
  const Dims band{band_rows(source.shape()), source.shape()[1]};
  if (source.file() != nullptr) on_host_.view(source.dtype(), band);
  if (only_copies(write)) return;
  const bool is_in_reach =
      source.file() != nullptr ? !device_.is_cuda() : is_aligned_on(*source.memory(), device_);
  if (!is_in_reach) grow(on_device_, band.product() * size_of(source.dtype()), device_);
  if (write.encode && source.dtype() != write.encoded_from)
    grow(rounded_, band.product() * size_of(write.encoded_from), device_);
  if (row_numbers_.view().data == nullptr) {
    const Tensor numbers(DType::i32, {kMaxBandRows});
    std::iota(numbers.as<std::int32_t>(), numbers.as<std::int32_t>() + kMaxBandRows, 0);
    row_numbers_ = Tensor::copy_of(numbers, device_);
  }
}

void Writer::write(const Write& write) {
  if (is_dry_) return;
  if (only_copies(write) && !device_.is_cuda()) return write.source.read(write.target);
  reserve(write);
  for_each_band(write.source.shape(), [&](std::int64_t first, std::int64_t count) {
    TensorView band = in_memory(write.source.slice(0, first, count));
    if (only_copies(write)) return copy(band, write.target.slice(0, first, count));
    band = on_device(band);
    if (!write.encode) return round(band, write.target.slice(0, first, count));
    if (band.dtype != write.encoded_from) {
      const TensorView rounded =
          TensorView::packed(rounded_.view().data, write.encoded_from, band.shape, device_);
      round(band, rounded);
      band = rounded;
    }
    write.encode(band, first);
    synchronize(device_);  // Before the buffers are used again.
  });
}

TensorView Writer::in_memory(const StoredTensor& band) {
  if (band.memory() != nullptr) return *band.memory();
  const TensorView staged = on_host_.view(band.dtype(), band.shape());
  band.read(staged);
  return staged;
}

TensorView Writer::on_device(const TensorView& band) const {
  if (is_aligned_on(band, device_)) return band;
  const TensorView staged = TensorView::packed(on_device_.view().data, band.dtype, band.shape, device_);
  copy(band, staged);
  return staged;
}

// Gathering every row converts them, with the same bits on any device.
void Writer::round(const TensorView& band, const TensorView& out) const {
  run(Embedding{.ids = row_numbers_.view().slice(0, 0, band.shape[0]), .table = band, .out = out});
  synchronize(device_);
}

}  // namespace samebits
