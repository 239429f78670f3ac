// Small text files that people may have edited.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace samebits {

// Throws InvalidArgument, naming the file and the cause. The limit is 16 MiB.
std::string read_text_file(const std::filesystem::path& file);

// Replaces `file` by rename, so that a reader sees all of the old text or all of the new.
void write_text_file(const std::filesystem::path& file, std::string_view text);

// The pieces between separators, empty ones included.
std::vector<std::string_view> split(std::string_view text, char separator);

// Without a byte-order mark or line ends, which may be LF or CRLF.
std::vector<std::string_view> lines_of(std::string_view text);

}  // namespace samebits
