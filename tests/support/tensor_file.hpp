#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace samebits::testing {

// All the tensors of a safetensors file, in memory.
class TensorFile {
 public:
  explicit TensorFile(const std::filesystem::path& path) {
    for (const auto& [name, tensor] : open_safetensors(path))
      views_[name] = owned_.emplace_back(tensor.read());
  }

  [[nodiscard]] const auto& tensors() const { return views_; }
  [[nodiscard]] bool contains(std::string_view name) const { return views_.contains(name); }
  [[nodiscard]] const TensorView& at(std::string_view name) const { return views_.at(std::string(name)); }

 private:
  std::vector<Tensor> owned_;
  std::map<std::string, TensorView, std::less<>> views_;
};

}  // namespace samebits::testing
