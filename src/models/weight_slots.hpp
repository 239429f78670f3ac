#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "models/weight_writer.hpp"

namespace samebits {

// Checked writes, which are yet to be made.
struct WeightUpdate {
  struct Write {
    ScaledWeight source;  // One matrix.
    ScaledWeight target;
  };

  std::vector<Write> writes;
  std::vector<Tensor> made;  // Scales as f32, and derived tensors.
};

// How a small tensor of a checkpoint becomes the one that the ops take.
struct Derivation {
  Dims shape;  // In the checkpoint.
  DType dtype = DType::f32;
  bool adds_one = false;

  // From floats at any address on any device, to a packed vector on the CPU. They are first rounded to
  // `dtype`, as the checkpoint would hold them.
  [[nodiscard]] Tensor apply(const TensorView& tensor) const;
};

// Where each tensor of a checkpoint went in a loaded model, so that it can be overwritten.
class WeightSlots {
 public:
  struct Slot {
    std::vector<ScaledWeight> parts;  // They share out the tensor's rows. None if the tensor is not used.
    bool mapped = false;              // It lies in the checkpoint's read-only file.
    std::optional<Derivation> derivation;  // Its one part is then a vector.
    std::optional<TensorView> fixed;  // An update may only repeat this, which belongs to an n-gram table.
  };

  void add(std::string name, Slot slot) { slots_.emplace(std::move(name), std::move(slot)); }
  void add_alias(std::string name, const std::string& other) { add(std::move(name), slots_.at(other)); }
  // Names that start with `alias` also mean those that start with `prefix`.
  void set_prefix_alias(std::string alias, std::string prefix) {
    alias_ = std::move(alias);
    prefix_ = std::move(prefix);
  }
  // Nothing under this module can be overwritten.
  void add_exl3(std::string module) { exl3_modules_.insert(std::move(module)); }

  // Refuses by name any tensor that cannot be written to a model on `device`.
  [[nodiscard]] WeightUpdate plan(const NamedTensors& tensors, Device device, const OnRead& on_read) const;

 private:
  [[nodiscard]] const Slot* find(const std::string& name) const;
  [[noreturn]] void refuse_stranger(const std::string& name) const;

  std::map<std::string, Slot, std::less<>> slots_;
  std::set<std::string, std::less<>> exl3_modules_;
  std::string alias_;
  std::string prefix_;
};

}  // namespace samebits
