#include "runtime/forward.hpp"

#include <utility>

#include "core/gpu.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace {

// Scratch is laid out for a multiple of this many rows, so that each buffer is as aligned as an allocation.
constexpr std::int64_t kScratchRows = kAllocationAlignment / Storage::kRowAlignment;

// A draft head has as many streams as the state that it takes, which may be fewer than the model's.
std::int64_t residual_width(const Layout& layout, const ModelSizes& sizes) {
  const Layout::Buffer* state = layout.find(kHeadState);
  return state != nullptr ? state->columns : sizes.streams * sizes.hidden;
}

}  // namespace

Activations::Activations(const Layout& layout, const ModelSizes& sizes, DType dtype, Device device,
                         std::int64_t rows, bool keeps_blocks)
    : layout_(layout),
      storage_(device),
      residual_(storage_.aligned_rows(DType::f32, {rows, residual_width(layout, sizes)})),
      delta_(storage_.aligned_rows(DType::f32, {rows, sizes.hidden})),
      normed_(storage_.aligned_rows(dtype, {rows, sizes.hidden})),
      scratch_(storage_.packed(DType::u8, {round_up(rows, kScratchRows) * layout.scratch_row_bytes()})),
      quantized_(storage_.packed(DType::e4m3,
                                 {rows * Storage::aligned_columns(DType::e4m3, layout.quantized_columns())})),
      scales_(storage_.packed(DType::f32, {rows * fp8_blocks(layout.quantized_columns())})) {
  for (const Layout::Buffer& buffer : layout.buffers()) {
    const std::int64_t sharers =
        buffer.name == kChosenBlocks && !keeps_blocks ? std::ssize(buffer.owners) : 1;
    buffers_.push_back(storage_.packed(buffer.dtype, {rows, buffer.columns / sharers}));
  }
}

TensorView Activations::buffer(std::string_view name) const {
  const Layout::Buffer* found = layout_.find(name);
  if (found != nullptr) return buffers_[found - layout_.buffers().data()];
  return TensorView::packed(nullptr, DType::i32, {residual_.shape[0], 0}, storage_.device());
}

Input Activations::input(const TensorView& plain, InputForms forms) const {
  if (!forms.quantized) return {forms, plain};
  const std::int64_t rows = plain.shape[0];
  const std::int64_t columns = plain.shape[1];
  const auto start_of = [&](const TensorView& room, std::int64_t width) {
    return room.slice(0, 0, rows * width).reshape({rows, width});
  };
  return {forms, plain,
          start_of(quantized_, Storage::aligned_columns(DType::e4m3, columns)).slice(1, 0, columns),
          start_of(scales_, fp8_blocks(columns))};
}

Forward::Forward(Executor& executor, const Batch& tokens, const ModelCache& cache,
                 const Activations& activations)
    : execute(executor),
      batch(tokens),
      residual(activations.residual_.slice(0, 0, tokens.ids.shape[0])),
      normed(activations.normed_.slice(0, 0, tokens.ids.shape[0])),
      delta(activations.delta_.slice(0, 0, tokens.ids.shape[0])),
      cache_(cache),
      activations_(activations) {}

TensorView Forward::operator[](const ColumnsHandle& columns) const {
  const TensorView& buffer = activations_.buffers_[columns.buffer];
  return buffer.slice(0, 0, residual.shape[0])
      .slice(1, columns.first < buffer.shape[1] ? columns.first : 0, columns.count);
}

TensorView Forward::operator[](const ScratchHandle& scratch) const {
  const std::int64_t rows = residual.shape[0];
  const std::byte* start =
      activations_.scratch_.as<std::byte>() + round_up(rows, kScratchRows) * scratch.bytes_before;
  const Dims shape{rows, Storage::aligned_columns(scratch.dtype, scratch.columns)};
  return TensorView::packed(start, scratch.dtype, shape, residual.device).slice(1, 0, scratch.columns);
}

TensorView Forward::vector(const ScratchHandle& scratch) const {
  return TensorView::packed((*this)[scratch].data, scratch.dtype, {residual.shape[0]}, residual.device);
}

TensorView Forward::streams() const {
  const std::int64_t hidden = normed.shape[1];
  return heads_of(residual, 0, residual.shape[1] / hidden, hidden);
}

bool Forward::fuses_passes() const {
  constexpr std::int64_t kLeastRows = 256;  // With fewer it gains nothing.
  return residual.shape[0] >= kLeastRows && !execute.meddles_with_outputs();
}

void Forward::joined() {
  pending.reset();
  if (const auto layer = std::exchange(ended_layer_, std::nullopt))
    execute.notify(&Hook::after_layer, *layer, residual);
}

void Forward::end_layer(std::int64_t layer) {
  if (pending) execute.notify(&Hook::on_layer_output, layer, *pending);
  ended_layer_ = layer;
}

}  // namespace samebits
