#include "models/weight_writer.hpp"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include "core/portable.hpp"
#include "samebits/embedding.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kBandElements = std::int64_t{1} << 23;
constexpr std::int64_t kMaxBandRows = std::int64_t{1} << 14;

// Whole blocks of scales, so that cutting changes no bit.
std::int64_t band_rows(const TensorView& matrix) {
  const std::int64_t rows = round_up(std::max<std::int64_t>(kBandElements / matrix.shape[1], 1), kFp8Block);
  return std::min({rows, kMaxBandRows, matrix.shape[0]});
}

template <class Body>
void for_each_band(const TensorView& matrix, const Body& body) {
  const std::int64_t rows = band_rows(matrix);
  for (std::int64_t first = 0; first < matrix.shape[0]; first += rows) {
    body(first, std::min(rows, matrix.shape[0] - first));
  }
}

TensorView matrix_at(const TensorView& stack, std::int64_t index) {
  return stack.slice(0, index, 1).reshape({stack.shape[1], stack.shape[2]});
}

void grow(Tensor& buffer, std::size_t bytes, Device device) {
  if (buffer.view().data != nullptr && buffer.view().span_bytes() >= bytes) return;
  buffer = Tensor(DType::u8, {static_cast<std::int64_t>(bytes)}, device);
}

}  // namespace

ScaledWeight ScaledWeight::of(const StoredMatrix& stored) {
  ScaledWeight views{.weight = stored.weight};
  if (stored.scale) views.scale = stored.scale->view();
  return views;
}

ScaledWeight ScaledWeight::rows(std::int64_t first, std::int64_t count) const {
  ScaledWeight part{.weight = weight.slice(-2, first, count)};
  if (scale) part.scale = scale->slice(-2, first / kFp8Block, fp8_blocks(count));
  return part;
}

ScaledWeight ScaledWeight::at(std::int64_t index) const {
  ScaledWeight one{.weight = matrix_at(weight, index)};
  if (scale) one.scale = matrix_at(*scale, index);
  return one;
}

bool same_content(const TensorView& one, const TensorView& other, const OnRead& on_read) {
  if (one.dtype != other.dtype || one.shape != other.shape) return false;
  if (one.data == other.data && one.device == other.device && one.strides == other.strides) return true;
  const Tensor ours(one.dtype, {band_rows(one), one.shape[1]});
  const Tensor theirs(one.dtype, ours.view().shape);
  bool same = true;
  for_each_band(one, [&](std::int64_t first, std::int64_t count) {
    const auto read = [&](const TensorView& matrix, const Tensor& buffer) {
      const TensorView band = buffer.view().slice(0, 0, count);
      copy(matrix.slice(0, first, count), band);
      if (on_read) on_read(matrix.slice(0, first, count));
      return std::string_view(band.as<char>(), band.span_bytes());
    };
    same = same && read(one, ours) == read(other, theirs);
  });
  return same;
}

WeightWriter::WeightWriter(Device device, bool ue8m0, OnRead on_read)
    : device_(device), ue8m0_(ue8m0), on_read_(std::move(on_read)) {}

bool WeightWriter::is_in_reach(const TensorView& source) const {
  return source.device == device_ && is_aligned(source);
}

void WeightWriter::reserve(const TensorView& source, const TensorView& target, DType plain) {
  if (source.dtype == target.dtype) return;
  const std::int64_t elements = band_rows(source) * source.shape[1];
  if (!is_in_reach(source)) grow(staged_, elements * size_of(source.dtype), device_);
  if (target.dtype == DType::e4m3 && source.dtype != plain) {
    grow(rounded_, elements * size_of(plain), device_);
  }
  if (row_numbers_.view().data == nullptr) {
    const Tensor numbers(DType::i32, {kMaxBandRows});
    std::iota(numbers.as<std::int32_t>(), numbers.as<std::int32_t>() + kMaxBandRows, 0);
    row_numbers_ = Tensor::copy_of(numbers, device_);
  }
}

void WeightWriter::write(const ScaledWeight& source, const ScaledWeight& target, DType plain) {
  reserve(source.weight, target.weight, plain);
  if (source.scale && target.scale) copy(*source.scale, *target.scale);
  for_each_band(source.weight, [&](std::int64_t first, std::int64_t count) {
    const TensorView band = source.weight.slice(0, first, count);
    if (band.dtype == target.weight.dtype) {
      copy(band, target.weight.slice(0, first, count));
    } else {
      convert(band, target.rows(first, count), plain);
    }
    if (on_read_) on_read_(band);
  });
}

void WeightWriter::convert(TensorView band, const ScaledWeight& target, DType plain) const {
  const auto within = [&](const Tensor& buffer, DType dtype) {
    return TensorView::packed(buffer.view().data, dtype, band.shape, device_);
  };
  // Gathering every row converts them, with the same bits on any device.
  const auto round_into = [&](const TensorView& out) {
    run(Embedding{.ids = row_numbers_.view().slice(0, 0, band.shape[0]), .table = band, .out = out});
    synchronize(device_);
    band = out;
  };
  if (!is_in_reach(band)) {
    copy(band, within(staged_, band.dtype));
    band = within(staged_, band.dtype);
  }
  if (!target.scale) return round_into(target.weight);
  if (band.dtype != plain) round_into(within(rounded_, plain));
  run(Fp8QuantizeWeight{.weight = band, .q = target.weight, .scale = *target.scale, .ue8m0 = ue8m0_});
  synchronize(device_);  // Before the buffers are used again.
}

}  // namespace samebits
