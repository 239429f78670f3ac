#include "formats/slots.hpp"

#include <algorithm>

#include "checkpoint/json.hpp"
#include "core/check.hpp"
#include "core/matrix.hpp"

namespace samebits {

const StoredTensor& Update::take(const std::string& name, const Dims& shape) {
  const StoredTensor& tensor = tensors_.at(name);
  if (tensor.shape() != shape)
    refuse("tensor {} has shape {}, but the model needs {}", name, to_string(tensor.shape()),
           to_string(shape));
  if (const TensorView* view = tensor.memory()) {
    if (view->device.is_cuda() && view->device != device_)
      refuse("tensor {} is on {}, but the model is on {}", name, to_string(view->device), to_string(device_));
    if (view->data == nullptr) refuse("tensor {} has a null pointer", name);
    if (view->strides.rank() != shape.rank() || (shape.rank() > 0 && !is_matrix(*view))) {
      refuse("tensor {} must be evenly spaced, contiguous rows, but shape {} has strides {}", name,
             to_string(shape), to_string(view->strides));
    }
  }
  skip(name);
  return tensor;
}

const StoredTensor& Update::take_floats(const std::string& name, const Dims& shape,
                                        std::string_view or_else) {
  const StoredTensor& tensor = take(name, shape);
  if (std::ranges::count(kFloatTypes, tensor.dtype()) == 0)
    refuse("tensor {} is {}, but must be f32 or bf16 or f16{}", name, to_string(tensor.dtype()), or_else);
  return tensor;
}

// A tied head and the embeddings are one weight, as are an expert and its part of a fused tensor.
void Update::add(const std::string& name, const std::vector<Write>& writes) {
  for (const Write& write : writes) {
    const auto [place, is_new] = write_of_target_.try_emplace(write.target.data, writes_.size());
    if (is_new) {
      writes_.emplace_back(name, write);
    } else if (const auto& [earlier_name, earlier] = writes_[place->second];
               !same_values(earlier.source, write.source, dtype_)) {
      refuse("tensors {} and {} differ, but are the same weight of the model", earlier_name, name);
    }
  }
}

void Slots::add_unused(std::string name) {
  unused_.insert(name);
  add(std::move(name), [](Update& update, const std::string& given) { update.skip(given); });
}

const Slot* Slots::find_exactly(std::string_view name) const {
  auto found = by_name_.find(name);
  for (std::size_t dot = name.rfind('.'); found == by_name_.end() && dot != std::string_view::npos && dot > 0;
       dot = name.rfind('.', dot - 1)) {
    found = by_name_.find(name.substr(0, dot + 1));
  }
  return found == by_name_.end() ? nullptr : &found->second;
}

const Slot* Slots::find(const std::string& name) const {
  const Slot* slot = find_exactly(name);
  for (const auto& [alias, prefix] : aliases_) {
    if (slot == nullptr && name.starts_with(alias)) slot = find_exactly(prefix + name.substr(alias.size()));
  }
  return slot;
}

void Slots::plan(Update& update) const {
  for (const auto& [name, tensor] : update.tensors()) {
    if (const Slot* slot = find(name); slot != nullptr && !update.is_taken(name)) (*slot)(update, name);
  }
  // A slot may take other tensors with its own, such as scales.
  for (const auto& [name, tensor] : update.tensors()) {
    if (!update.is_taken(name)) refuse("the model has no tensor {}", brief(name));
  }
}

}  // namespace samebits
