#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace samebits {

// A regular file as it was when it was opened. It may be deleted or replaced meanwhile, but once it is
// written to, reading is refused. It is never mapped: a mapping changes with the file, and kills its reader
// if that shrinks.
class File {
 public:
  // Throws InvalidArgument, naming the file and the cause.
  explicit File(std::filesystem::path path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::size_t size() const { return opened_.st_size; }

  [[nodiscard]] std::vector<std::byte> read(std::int64_t offset, std::size_t bytes) const;
  // What this gives counts only once refuse_changed() has passed, which one call can do for many reads.
  void read_unchecked(std::int64_t offset, std::span<std::byte> out) const;
  void refuse_changed() const;
  // Or each small read from disk would bring in its neighbours.
  void expect_random_reads() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  struct stat opened_ {};
};

}  // namespace samebits
