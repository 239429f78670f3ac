#include "models/weight_placer.hpp"

#include "checkpoint/convert.hpp"
#include "checkpoint/fp8_layout.hpp"
#include "core/check.hpp"
#include "models/executor.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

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

bool WeightPlacer::stays_mapped(const TensorView& stored, DType dtype) const {
  return !options_.copy_weights && !device().is_cuda() && stored.dtype == dtype && is_aligned(stored);
}

TensorView WeightPlacer::place(const TensorView& stored) {
  if (stays_mapped(stored, stored.dtype)) return stored;
  const TensorView placed = copy_of(stored);
  checkpoint_.evict(stored);
  return placed;
}

TensorView WeightPlacer::copy_of(const TensorView& source) {
  const TensorView target = storage_.packed(source.dtype, source.shape);
  copy(source, target);
  return target;
}

ScaledWeight WeightPlacer::allocate(DType dtype, const Dims& shape) {
  const Dims padded = with_last(shape, Storage::aligned_columns(dtype, shape[-1]));
  ScaledWeight room{.weight = storage_.packed(dtype, padded).slice(-1, 0, shape[-1])};
  if (dtype == DType::e4m3) room.scale = storage_.packed(DType::f32, fp8_scale_shape(shape));
  return room;
}

void WeightPlacer::write(const ScaledWeight& stored, const ScaledWeight& target) {
  if (stored.weight.dtype == target.weight.dtype) {
    copy(stored.weight, target.weight);
    if (stored.scale && target.scale) copy(*stored.scale, *target.scale);
  } else if (target.scale) {
    quantize(stored.weight, target.weight, *target.scale);
  } else {
    const Tensor aligned = Tensor::copy_of(stored.weight, Device::cpu());
    copy(rounded_copy(aligned, target.weight.dtype), target.weight);
  }
  checkpoint_.evict(stored.weight);
}

void WeightPlacer::quantize(const TensorView& weight, const TensorView& q, const TensorView& scale) {
  const bool in_reach = !device().is_cuda() && is_aligned(weight);
  Executor execute(device());
  execute(Fp8QuantizeWeight{
      .weight = in_reach ? weight : stage(weight), .q = q, .scale = scale, .ue8m0 = ue8m0_});
  synchronize(device());  // Before the staged copy is replaced.
}

TensorView WeightPlacer::stage(const TensorView& weight) {
  const auto bytes = static_cast<std::int64_t>(weight.elements() * size_of(weight.dtype));
  if (staging_.view().data == nullptr || staging_.view().elements() < bytes) {
    staging_ = Tensor(DType::u8, {bytes}, device());
  }
  const auto staged = TensorView::packed(staging_.view().data, weight.dtype, weight.shape, device());
  copy(weight, staged);
  return staged;
}

void WeightPlacer::report_progress() const {
  if (options_.on_progress) options_.on_progress(checkpoint_.taken_bytes(), checkpoint_.total_bytes());
}

}  // namespace samebits
