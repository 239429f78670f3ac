#include "checkpoint/file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

#include "core/refuse.hpp"

namespace samebits {
namespace {

[[noreturn]] void refuse_unreadable(const std::filesystem::path& path) {
  const std::error_code cause(errno, std::generic_category());
  refuse("cannot read {}: {}", path.string(), cause.message());
}

bool operator==(const timespec& one, const timespec& other) {
  return one.tv_sec == other.tv_sec && one.tv_nsec == other.tv_nsec;
}

// A copy can put the time of writing back, but not the time of the last change to the inode. Deleting,
// linking and chmod move that one too.
bool was_written(const struct stat& before, const struct stat& now) {
  const auto attributes = [](const struct stat& file) {
    return std::tuple(file.st_nlink, file.st_mode, file.st_uid, file.st_gid);
  };
  return now.st_size != before.st_size || now.st_mtim != before.st_mtim ||
         (now.st_ctim != before.st_ctim && attributes(now) == attributes(before));
}

}  // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
File::File(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) refuse_unreadable(path_);
  if (fstat(descriptor_, &opened_) == 0 && S_ISREG(opened_.st_mode)) return;
  close(descriptor_);
  refuse("cannot read {}: it is not a regular file", path_.string());
}

File::~File() { close(descriptor_); }

std::vector<std::byte> File::read(std::int64_t offset, std::size_t bytes) const {
  std::vector<std::byte> content(bytes);
  read_unchecked(offset, content);
  refuse_changed();
  return content;
}

void File::read_unchecked(std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse_unreadable(path_);
    if (count == 0) refuse("{} was overwritten after it was opened", path_.string());
    offset += count;
    out = out.subspan(count);
  }
}

void File::refuse_changed() const {
  struct stat now {};
  if (fstat(descriptor_, &now) != 0) refuse_unreadable(path_);
  if (was_written(opened_, now)) refuse("{} was overwritten after it was opened", path_.string());
}

void File::expect_random_reads() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM); }

}  // namespace samebits
