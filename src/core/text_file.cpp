#include "core/text_file.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <fstream>

#include "core/refuse.hpp"

namespace samebits {

namespace fs = std::filesystem;

std::string read_text_file(const fs::path& file) {
  constexpr std::uintmax_t kMaxBytes = 16 << 20;
  std::error_code error;
  if (!fs::is_regular_file(file, error))
    refuse("cannot read {}: {}", file.string(), error ? error.message() : "it is not a regular file");
  const std::uintmax_t size = fs::file_size(file);
  if (size > kMaxBytes)
    refuse("cannot read {}: it has {} bytes, past the limit of 16 MiB", file.string(), size);
  std::string text(size, '\0');
  std::ifstream stream(file, std::ios::binary);
  if (!stream.read(text.data(), std::ssize(text)))
    refuse("cannot read {}: {}", file.string(), std::strerror(errno));
  return text;
}

void write_text_file(const fs::path& file, std::string_view text) {
  std::error_code error;
  const bool exists = fs::exists(file, error);
  if (exists && !fs::is_regular_file(file))
    refuse("cannot write {}: it is not a regular file", file.string());
  const fs::path target = exists ? fs::canonical(file) : file;  // A link stays a link.
  const fs::path draft = fmt::format("{}.{}.partial", target.string(), getpid());
  std::ofstream stream(draft, std::ios::binary);
  stream << text;
  stream.close();
  if (stream) {
    fs::rename(draft, target, error);
  } else {
    error.assign(errno, std::generic_category());
  }
  if (!error) return;
  const std::string cause = error.message();
  fs::remove(draft, error);
  refuse("cannot write {}: {}", file.string(), cause);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    pieces.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  pieces.push_back(text);
  return pieces;
}

std::vector<std::string_view> lines_of(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::vector<std::string_view> lines = split(text, '\n');
  if (lines.back().empty()) lines.pop_back();
  for (std::string_view& line : lines) {
    if (line.ends_with('\r')) line.remove_suffix(1);
  }
  return lines;
}

}  // namespace samebits
