#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace samebits {

// The tensors of a model folder, in one file or several. A loader takes each once, so that none is
// overlooked. Views stay valid for as long as the checkpoint lives.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);
  // Packed tensors on the CPU, which must outlive a model that does not copy them.
  explicit Checkpoint(NamedTensors tensors);

  // Taken or not, each at whatever address the file has it.
  [[nodiscard]] const NamedTensors& tensors() const { return tensors_; }

  // Nothing if the tensor is absent or already taken. It may be at any address.
  std::optional<TensorView> take_if_present(std::string_view name);
  // Refuses a missing tensor, and another shape or dtype.
  TensorView take(std::string_view name, const Dims& shape, std::span<const DType> dtypes);
  // The same, but at whatever address the file has it: for a caller that will copy it anyway.
  TensorView take_unaligned(std::string_view name, const Dims& shape, std::span<const DType> dtypes);
  // Refuses a missing tensor.
  [[nodiscard]] Dims shape_of(std::string_view name) const { return find(name)->second.shape; }
  [[nodiscard]] bool holds(std::string_view name) const { return untaken_.contains(name); }
  void refuse_untaken() const;

  [[nodiscard]] std::size_t total_bytes() const { return total_bytes_; }
  [[nodiscard]] std::size_t taken_bytes() const { return taken_bytes_; }
  // As in SafetensorsFile.
  void evict(const TensorView& tensor) const;
  // Reading a page maps its neighbours too, so evicting tensors one by one leaves some behind.
  void evict_all() const;
  void refuse_changed_files() const;

 private:
  void open_shards(const std::filesystem::path& index);
  void add(const std::filesystem::path& file);
  [[nodiscard]] NamedTensors::const_iterator find(std::string_view name) const;
  TensorView remove(std::string_view name);
  TensorView aligned(const TensorView& view);

  std::vector<SafetensorsFile> files_;
  NamedTensors tensors_;
  NamedTensors untaken_;
  std::vector<Tensor> realigned_;
  std::size_t total_bytes_ = 0;
  std::size_t taken_bytes_ = 0;
};

}  // namespace samebits
