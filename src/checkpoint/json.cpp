#include "checkpoint/json.hpp"

#include "checkpoint/mapped_file.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

// The parser takes any depth, but printing and copying a value recurse. Counting first also keeps a file of
// nothing but brackets from using many times its size in memory.
bool nests_too_deeply(std::string_view text) {
  constexpr int kMaxDepth = 32;
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size() && depth <= kMaxDepth; ++i) {
    const char letter = text[i];
    if (letter == '"') in_string = !in_string;
    if (in_string && letter == '\\') ++i;
    if (!in_string && (letter == '[' || letter == '{')) ++depth;
    if (!in_string && (letter == ']' || letter == '}')) --depth;
  }
  return depth > kMaxDepth;
}

}  // namespace

Json parse_json_object(std::span<const std::byte> text, const std::string& source) {
  const std::string_view letters(reinterpret_cast<const char*>(text.data()), text.size());
  if (nests_too_deeply(letters)) refuse("{} is nested too deeply", source);
  Json value;
  try {
    value = Json::parse(letters);
  } catch (const Json::parse_error& error) {
    refuse("{} is not valid JSON in UTF-8: it goes wrong at byte {}", source, error.byte);
  } catch (const Json::out_of_range&) {
    refuse("{} holds a number that is too large", source);
  }
  if (!value.is_object()) refuse("{} must hold a JSON object, not {}", source, brief(value));
  return value;
}

Json read_json_object(const std::filesystem::path& path) {
  constexpr std::size_t kMaxBytes = 100'000'000;
  const MappedFile file(path);
  if (file.bytes().size() > kMaxBytes) refuse("{} is larger than {} bytes", path.string(), kMaxBytes);
  return parse_json_object(file.bytes(), path.string());
}

std::string brief(const Json& value) {
  constexpr std::size_t kMaxLength = 120;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

}  // namespace samebits
