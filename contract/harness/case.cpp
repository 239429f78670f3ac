#include "harness/case.hpp"

#include <algorithm>

#include "core/portable.hpp"
#include "core/refuse.hpp"

namespace samebits::contract {

Fill bell(float deviation, float mean) {
  return [=](const TensorView& view, const Draw& draw) { fill_random(view, draw.seed, deviation, mean); };
}

Fill integers(std::function<std::int32_t(std::int64_t, const Draw&)> value) {
  return [value = std::move(value)](const TensorView& view, const Draw& draw) {
    for (std::int64_t i = 0; i < view.elements(); ++i) view.as<std::int32_t>()[i] = value(i, draw);
  };
}

Operand Operand::by_row(int axis, std::int64_t rows) const {
  Operand changed = *this;
  changed.batch_axis = axis;
  changed.rows_per_index = rows;
  return changed;
}

Operand Operand::spaced(std::int64_t elements, std::int64_t shift) const {
  Operand changed = *this;
  changed.gap = elements;
  changed.offset = shift;
  return changed;
}

Operand Operand::with(std::vector<std::pair<std::int64_t, float>> values) const {
  for (const auto& [index, value] : values) {
    if (index < 0 || index >= shape.product()) refuse("operand {} has no element {}", name, index);
  }
  Operand changed = *this;
  changed.fill = [before = fill, values = std::move(values)](const TensorView& view, const Draw& draw) {
    before(view, draw);
    for (const auto& [index, value] : values) set_value(view, index, value);
  };
  return changed;
}

Operand input(std::string name, DType dtype, const Dims& shape, Fill fill) {
  return {.name = std::move(name), .dtype = dtype, .shape = shape, .fill = std::move(fill)};
}

Operand output(std::string name, DType dtype, const Dims& shape) {
  return {.name = std::move(name), .dtype = dtype, .shape = shape, .written = true};
}

Operand state(std::string name, DType dtype, const Dims& shape, Fill fill) {
  return {.name = std::move(name), .dtype = dtype, .shape = shape, .fill = std::move(fill), .written = true};
}

Operand description(std::string name, std::int64_t capacity, Describe describe) {
  return {.name = std::move(name), .dtype = DType::i32, .shape = {capacity}, .describe = std::move(describe)};
}

std::optional<TensorView> Views::find(std::string_view name) const {
  for (const auto& [own_name, view] : entries) {
    if (own_name == name) return view;
  }
  return std::nullopt;
}

TensorView Views::operator[](std::string_view name) const {
  const std::optional<TensorView> view = find(name);
  if (!view) refuse("the case has no operand '{}'", name);
  return *view;
}

std::int64_t Case::rows() const {
  for (const Operand& operand : operands) {
    if (operand.batch_axis && operand.rows_per_index == 1) return operand.shape[*operand.batch_axis];
  }
  return 0;
}

std::int64_t Case::row_step() const {
  return std::ranges::max_element(operands, {}, &Operand::rows_per_index)->rows_per_index;
}

Sample Case::sample_of(Window window) const {
  Sample sample;
  for (const Operand& operand : operands) {
    if (!operand.batch_axis) continue;
    sample.push_back({operand.name, *operand.batch_axis, window.first / operand.rows_per_index,
                      ceil_div(window.count, operand.rows_per_index)});
  }
  return sample;
}

Views Case::narrowed(Views views, int draw, Window window) const {
  const Sample sample = sample_of(window);
  for (std::size_t i = 0; i < operands.size(); ++i) {
    auto& [operand, view] = views.entries[i];
    view = operands[i].describe ? view.slice(0, 0, std::ssize(operands[i].describe(draw, window)))
                                : cropped(view, operand, sample);
  }
  return views;
}

TensorView cropped(TensorView view, std::string_view operand, const Sample& sample) {
  for (const Crop& crop : sample) {
    if (crop.operand == operand) view = view.slice(crop.axis, crop.first, crop.count);
  }
  return view;
}

}  // namespace samebits::contract
