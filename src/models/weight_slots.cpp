#include "models/weight_slots.hpp"

#include <algorithm>
#include <string_view>

#include "checkpoint/convert.hpp"
#include "checkpoint/fp8_layout.hpp"
#include "checkpoint/json.hpp"
#include "core/check.hpp"
#include "core/matrix.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace {

using Slot = WeightSlots::Slot;

Dims shape_of(const Slot& slot) {
  if (slot.derivation) return slot.derivation->shape;
  Dims shape = slot.parts.front().weight.shape;
  if (slot.parts.size() > 1) shape[-2] *= std::ssize(slot.parts);
  return shape;
}

ScaledWeight as_rows(const ScaledWeight& view) {
  if (view.weight.rank() > 1) return view;
  return {.weight = view.weight.reshape({1, view.weight.elements()})};
}

// Gathers the writes of one update.
class Planner {
 public:
  Planner(const NamedTensors& tensors, Device device, const OnRead& on_read)
      : tensors_(tensors), device_(device), on_read_(on_read) {}

  void add(const std::string& name, const TensorView& tensor, const Slot& slot) {
    used_.insert(name);
    if (slot.fixed) require_unchanged(name, tensor, *slot.fixed);
    if (slot.parts.empty()) return;
    if (slot.mapped) {
      refuse("tensor {} is read from the mapped file: to update it, load the model with copy_weights", name);
    }
    check_view(name, tensor, shape_of(slot));
    const ScaledWeight source = as_rows(source_of(name, tensor, slot));
    std::int64_t row = 0;
    for (const ScaledWeight& whole : slot.parts) {
      const ScaledWeight target = as_rows(whole);
      const ScaledWeight part = source.rows(row, target.weight.shape[-2]);
      row += target.weight.shape[-2];
      if (target.weight.rank() == 2) {
        add_write(name, {part, target});
        continue;
      }
      for (std::int64_t i = 0; i < target.weight.shape[0]; ++i) add_write(name, {part.at(i), target.at(i)});
    }
  }

  [[nodiscard]] bool used(const std::string& name) const { return used_.contains(name); }
  WeightUpdate finish() { return std::move(update_); }

 private:
  void check_view(const std::string& name, const TensorView& tensor, const Dims& shape) const {
    if (tensor.shape != shape) {
      refuse("tensor {} has shape {}, but the model needs {}", name, to_string(tensor.shape),
             to_string(shape));
    }
    if (tensor.device.is_cuda() && tensor.device != device_) {
      refuse("tensor {} is on {}, but the model is on {}", name, to_string(tensor.device),
             to_string(device_));
    }
    if (tensor.data == nullptr) refuse("tensor {} has a null pointer", name);
    if (tensor.strides.rank() != shape.rank() || !is_matrix(tensor)) {
      refuse("tensor {} must be evenly spaced, contiguous rows, but shape {} has strides {}", name,
             to_string(shape), to_string(tensor.strides));
    }
  }

  void require_unchanged(const std::string& name, const TensorView& tensor, const TensorView& fixed) const {
    const TensorView rows = as_rows({.weight = fixed}).weight;
    if (tensor.shape == fixed.shape) {
      const TensorView given = as_rows({.weight = tensor}).weight;
      check_view(name, given, rows.shape);
      if (same_content(given, rows, on_read_)) return;
    }
    refuse("tensor {} belongs to an n-gram table, which cannot be changed in place", name);
  }

  ScaledWeight source_of(const std::string& name, const TensorView& tensor, const Slot& slot) {
    if (std::ranges::find(kFloatTypes, tensor.dtype) != kFloatTypes.end()) {
      if (!slot.derivation) return {.weight = tensor};
      return {.weight = update_.made.emplace_back(slot.derivation->apply(tensor))};
    }
    const ScaledWeight& target = slot.parts.front();
    if (tensor.dtype != DType::e4m3 || !target.scale) {
      refuse("tensor {} is {}, but must be f32 or bf16 or f16{}", name, to_string(tensor.dtype),
             target.scale ? " or e4m3" : "");
    }
    if (slot.parts.size() > 1 && target.weight.shape[-2] % kFp8Block != 0) {
      refuse("tensor {} has a block of scales that spans gate and up, as {} is no multiple of {}", name,
             target.weight.shape[-2], kFp8Block);
    }
    const std::vector<std::string> scale_names = fp8_scale_names(name);
    for (const std::string& scale_name : scale_names) {
      const auto found = tensors_.find(scale_name);
      if (found == tensors_.end()) continue;
      check_view(scale_name, found->second, fp8_scale_shape(tensor.shape));
      used_.insert(found->first);
      return {tensor, update_.made.emplace_back(widen_fp8_scales(scale_name, found->second)).view()};
    }
    refuse("tensor {} is e4m3, so {} must come in the same update", name, scale_names.front());
  }

  // A tied head and the embeddings are one weight, as are an expert and its part of a fused tensor.
  void add_write(const std::string& name, const WeightUpdate::Write& write) {
    const auto [place, is_new] = written_.try_emplace(write.target.weight.data, name, update_.writes.size());
    if (is_new) return update_.writes.push_back(write);
    const auto& [earlier_name, index] = place->second;
    const ScaledWeight& earlier = update_.writes[index].source;
    if (same_content(earlier.weight, write.source.weight, on_read_) &&
        (!earlier.scale || !write.source.scale || same_content(*earlier.scale, *write.source.scale, {}))) {
      return;
    }
    refuse("tensors {} and {} differ, but are the same weight of the model", earlier_name, name);
  }

  const NamedTensors& tensors_;
  Device device_;
  const OnRead& on_read_;
  WeightUpdate update_;
  std::set<std::string_view> used_;
  std::map<const void*, std::pair<std::string_view, std::size_t>> written_;  // A name, and its write.
};

}  // namespace

Tensor Derivation::apply(const TensorView& tensor) const {
  const Tensor aligned = Tensor::copy_of(tensor, Device::cpu());
  Tensor stored = rounded_copy(aligned.view().reshape({tensor.elements()}), dtype);
  if (!adds_one) return stored;
  Tensor factors = rounded_copy(stored, DType::f32);
  std::for_each_n(factors.as<float>(), tensor.elements(), [](float& factor) { factor += 1; });
  return factors;
}

const Slot* WeightSlots::find(const std::string& name) const {
  auto found = slots_.find(name);
  if (found == slots_.end() && name.starts_with(alias_))
    found = slots_.find(prefix_ + name.substr(alias_.size()));
  return found == slots_.end() ? nullptr : &found->second;
}

WeightUpdate WeightSlots::plan(const NamedTensors& tensors, Device device, const OnRead& on_read) const {
  Planner planner(tensors, device, on_read);
  for (const auto& [name, tensor] : tensors) {
    if (const Slot* slot = find(name)) planner.add(name, tensor, *slot);
  }
  for (const auto& [name, tensor] : tensors) {
    if (!planner.used(name)) refuse_stranger(name);
  }
  return planner.finish();
}

void WeightSlots::refuse_stranger(const std::string& name) const {
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    if (!exl3_modules_.contains(name.substr(0, dot))) continue;
    refuse("tensor {} belongs to an EXL3 module, which cannot be replaced in place", brief(name));
  }
  for (const auto& [weight, slot] : slots_) {
    const std::vector<std::string> scale_names = fp8_scale_names(weight);
    if (std::ranges::find(scale_names, name) == scale_names.end()) continue;
    refuse("tensor {} is a scale, so it must be the only one of an e4m3 {} in the same update", name, weight);
  }
  refuse("the model has no tensor {}", brief(name));
}

}  // namespace samebits
