#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace samebits {

// A whole regular file, mapped read-only. Moving it keeps its bytes where they are.
class MappedFile {
 public:
  // Throws InvalidArgument, naming the file and the cause.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_.get(), data_.get_deleter().size}; }
  // Takes the pages under `part` out of the process's memory. They are read again if touched.
  void evict(std::span<const std::byte> part) const;

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};
};

}  // namespace samebits
