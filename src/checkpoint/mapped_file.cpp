#include "checkpoint/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <functional>
#include <system_error>

#include "core/refuse.hpp"

namespace samebits {
namespace {

[[noreturn]] void refuse_unreadable(const std::filesystem::path& path) {
  const std::error_code cause(errno, std::generic_category());
  refuse("cannot read {}: {}", path.string(), cause.message());
}

std::int64_t written_ns(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) refuse_unreadable(path);
  const auto close_file = [](const int* file) { close(*file); };
  const std::unique_ptr<int, decltype(close_file)> closer(&descriptor, close_file);

  struct stat status {};
  if (fstat(descriptor, &status) != 0) refuse_unreadable(path);
  if (!S_ISREG(status.st_mode)) refuse("cannot read {}: it is not a regular file", path.string());
  path_ = std::filesystem::absolute(path);
  stamp_ = {status.st_dev, status.st_ino, written_ns(status)};
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) refuse_unreadable(path);
  data_ = {static_cast<std::byte*>(data), Unmap{size}};
}

void MappedFile::evict(std::span<const std::byte> part) const {
  const std::span<const std::byte> whole = bytes();
  const std::less<> before;
  if (part.empty() || before(part.data(), whole.data()) ||
      !before(part.data(), whole.data() + whole.size())) {
    return;
  }
  const std::size_t offset = part.data() - whole.data();
  const std::size_t lead = offset % sysconf(_SC_PAGESIZE);
  madvise(data_.get() + offset - lead, lead + part.size(), MADV_DONTNEED);
}

bool MappedFile::has_changed() const {
  struct stat status {};
  if (stat(path_.c_str(), &status) != 0) return false;
  return status.st_dev == stamp_.device && status.st_ino == stamp_.inode &&
         (written_ns(status) != stamp_.written_ns ||
          static_cast<std::size_t>(status.st_size) != bytes().size());
}

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, size); }

}  // namespace samebits
