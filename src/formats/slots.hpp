// Where each tensor of a checkpoint went in a loaded model, so that it can be overwritten.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/writer.hpp"

namespace samebits {

// The tensors of one update, and the writes that they become. Nothing is written until all are checked.
class Update {
 public:
  // `dtype` is that of the model's activations.
  Update(const StoredTensors& tensors, Device device, DType dtype)
      : tensors_(tensors), device_(device), dtype_(dtype) {}

  [[nodiscard]] const StoredTensors& tensors() const { return tensors_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  // Refuses another shape, and memory that the model cannot read.
  const StoredTensor& take(const std::string& name, const Dims& shape);
  // The same, and refuses anything but f32, bf16 and f16. `or_else` continues that list.
  const StoredTensor& take_floats(const std::string& name, const Dims& shape, std::string_view or_else = {});
  void skip(const std::string& name) { taken_.insert(tensors_.find(name)->first); }
  [[nodiscard]] bool is_taken(const std::string& name) const { return taken_.contains(name); }

  // Refuses a target that another tensor has already given other values.
  void add(const std::string& name, const std::vector<Write>& writes);
  // Each with the name of its tensor.
  [[nodiscard]] const std::vector<std::pair<std::string, Write>>& writes() const { return writes_; }

 private:
  const StoredTensors& tensors_;
  Device device_;
  DType dtype_;
  std::set<std::string_view> taken_;
  std::vector<std::pair<std::string, Write>> writes_;
  std::map<const void*, std::size_t> write_of_target_;
};

// Adds the writes that the tensor `name` of an update asks for, or refuses it.
using Slot = std::function<void(Update& update, const std::string& name)>;

class Slots {
 public:
  void add(std::string name, Slot slot) { by_name_.emplace(std::move(name), std::move(slot)); }
  // For the tensors that start with `prefix`, which ends in a dot, and have no slot of their own.
  void add_all_under(std::string prefix, Slot slot) { add(std::move(prefix), std::move(slot)); }
  // For a tensor that nothing needs.
  void add_unused(std::string name);
  void add_alias(std::string name, const std::string& other) { add(std::move(name), by_name_.at(other)); }
  // Names that start with `alias` also mean those that start with `prefix`.
  void add_prefix_alias(std::string alias, std::string prefix) {
    aliases_.emplace(std::move(alias), std::move(prefix));
  }
  [[nodiscard]] bool is_unused(const std::string& name) const { return unused_.contains(name); }

  // Refuses by name any tensor that cannot be written.
  void plan(Update& update) const;

 private:
  [[nodiscard]] const Slot* find(const std::string& name) const;
  [[nodiscard]] const Slot* find_exactly(std::string_view name) const;

  std::map<std::string, Slot, std::less<>> by_name_;
  std::set<std::string> unused_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace samebits
