#include "models/weight_placer.hpp"

#include "checkpoint/fp8_layout.hpp"
#include "core/check.hpp"

namespace samebits {

bool WeightPlacer::stays_mapped(const TensorView& stored, DType dtype) const {
  return !options_.copy_weights && !device().is_cuda() && stored.dtype == dtype && is_aligned(stored);
}

TensorView WeightPlacer::place(const TensorView& stored) {
  if (stays_mapped(stored, stored.dtype)) return stored;
  const TensorView placed = storage_.packed(stored.dtype, stored.shape);
  const std::int64_t count = stored.rank() > 1 ? stored.shape[0] : 1;
  const Dims rows{count, stored.elements() / count};
  write({.weight = stored.reshape(rows)}, {.weight = placed.reshape(rows)});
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
  writer_.write(stored, target, stored.weight.dtype);
}

OnRead WeightPlacer::evicting() const {
  return [&checkpoint = checkpoint_](const TensorView& part) { checkpoint.evict(part); };
}

void WeightPlacer::report_progress() const {
  if (options_.on_progress) options_.on_progress(checkpoint_.taken_bytes(), checkpoint_.total_bytes());
}

}  // namespace samebits
