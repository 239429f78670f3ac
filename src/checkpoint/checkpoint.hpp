#pragma once

#include <cstddef>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/stored_tensor.hpp"

namespace samebits {

// The tensors of a model folder, in one file or several.
StoredTensors open_checkpoint(const std::filesystem::path& folder);

// The files that an index of shards lists. Refuses a name that leads out of its folder.
std::vector<std::string> shard_names(const std::filesystem::path& index);

std::set<const File*> files_of(const StoredTensors& tensors);

// Hands a checkpoint's tensors to a loader, each once, so that none is overlooked.
class CheckpointReader {
 public:
  // The tensors must outlive it.
  explicit CheckpointReader(const StoredTensors& tensors) : tensors_(tensors) {}

  [[nodiscard]] bool holds(std::string_view name) const {
    return tensors_.contains(name) && !taken_.contains(name);
  }
  // Refuses a missing tensor.
  [[nodiscard]] const StoredTensor& peek(std::string_view name) const;
  // Also refuses another shape or dtype.
  const StoredTensor& take(std::string_view name, const Dims& shape, std::span<const DType> dtypes);
  // Whether or not there is such a tensor.
  void skip(std::string_view name);

  [[nodiscard]] std::vector<std::string> untaken(std::string_view prefix = {}) const;
  // Refuses a tensor that nothing took, and a file that was written to after its own tensors were read.
  void finish() const;
  [[nodiscard]] std::size_t taken_bytes() const { return taken_bytes_; }

 private:
  const StoredTensors& tensors_;
  std::set<std::string_view> taken_;
  std::size_t taken_bytes_ = 0;
};

}  // namespace samebits
