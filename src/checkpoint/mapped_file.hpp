#pragma once

#include <cstddef>
#include <cstdint>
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
  // Whether the file was written to since it was mapped. Deleting or replacing it leaves the bytes alone.
  [[nodiscard]] bool has_changed() const;

 private:
  struct Stamp {
    std::uint64_t device = 0;
    std::uint64_t inode = 0;
    std::int64_t written_ns = 0;
  };

  struct Unmap {
    std::size_t size;
    void operator()(std::byte* data) const;
  };

  std::filesystem::path path_;
  Stamp stamp_;
  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};
};

}  // namespace samebits
