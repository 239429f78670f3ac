#pragma once

#include <functional>
#include <map>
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
  std::vector<Tensor> scales;  // Those of the sources, as f32.
};

// Where each tensor of a checkpoint went in a loaded model, so that it can be overwritten.
class WeightSlots {
 public:
  struct Slot {
    std::vector<ScaledWeight> parts;  // They share out the tensor's rows. None if the tensor is not used.
    bool mapped = false;              // It lies in the checkpoint's read-only file.
  };

  void add(std::string name, Slot slot) { slots_.emplace(std::move(name), std::move(slot)); }
  void add_alias(std::string name, const std::string& other) { add(std::move(name), slots_.at(other)); }
  // Nothing under this module can be overwritten.
  void add_exl3(std::string module) { exl3_modules_.insert(std::move(module)); }

  // Refuses by name any tensor that cannot be written to a model on `device`.
  [[nodiscard]] WeightUpdate plan(const NamedTensors& tensors, Device device, const OnRead& on_read) const;

 private:
  [[noreturn]] void refuse_stranger(const std::string& name) const;

  std::map<std::string, Slot, std::less<>> slots_;
  std::set<std::string, std::less<>> exl3_modules_;
};

}  // namespace samebits
