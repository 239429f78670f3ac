#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/mapped_file.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

using NamedTensors = std::map<std::string, TensorView, std::less<>>;

inline bool is_aligned(const TensorView& view) {
  return reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0;
}

// As a header spells it: "BF16".
std::string_view safetensors_name(DType dtype);

// One mapped safetensors file. Its views are read-only, on the CPU, and valid for as long as it lives.
class SafetensorsFile {
 public:
  static constexpr std::size_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

  // Some writers do not pad the header, which leaves their tensors misaligned.
  enum class Misaligned : std::uint8_t { copy, leave };

  // Checks the whole header against the file's size. Throws InvalidArgument, naming the file and the cause.
  explicit SafetensorsFile(const std::filesystem::path& path, Misaligned misaligned = Misaligned::copy);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const NamedTensors& tensors() const { return tensors_; }
  [[nodiscard]] bool contains(std::string_view name) const { return tensors_.contains(name); }
  // Refuses a name that the file lacks.
  [[nodiscard]] const TensorView& at(std::string_view name) const;

  // Gives back the memory behind a tensor that has been copied elsewhere. The view stays valid.
  void evict(const TensorView& tensor) const;
  void evict_all() const { file_.evict(file_.bytes()); }
  // Refuses a file that was written to since it was opened.
  void refuse_changed() const;

 private:
  std::filesystem::path path_;
  MappedFile file_;
  NamedTensors tensors_;
  std::vector<Tensor> realigned_;
};

}  // namespace samebits
