#include "checkpoint/json.hpp"

#include "checkpoint/mapped_file.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

constexpr int kMaxDepth = 32;
constexpr std::size_t kMaxValues = 4'000'000;  // A tensor has about eight in a header, and one in an index.
constexpr std::size_t kQuicklyParsedBytes = 1'000'000;

// One quick pass that needs no memory. Parsed, small values take many times their text's size; and though the
// parser takes any depth, printing and copying a value recurse.
void check_outline(std::string_view text, const std::string& source) {
  std::int64_t depth = 0;
  std::size_t values = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      if (letter == '\\') ++i;
      continue;
    }
    const bool opens = letter == '[' || letter == '{';
    if (letter == ']' || letter == '}') --depth;
    if (opens && ++depth > kMaxDepth) refuse("{} is nested too deeply", source);
    if ((opens || letter == ',') && ++values > kMaxValues)
      refuse("{} holds more than {} values", source, kMaxValues);
  }
  // Of a short text, the parser names the very byte.
  if (depth > 0 && text.size() > kQuicklyParsedBytes)
    refuse("{} is not valid JSON: a bracket is never closed, as in a truncated file", source);
}

}  // namespace

Json parse_json_object(std::span<const std::byte> text, const std::string& source) {
  const std::string_view letters(reinterpret_cast<const char*>(text.data()), text.size());
  check_outline(letters, source);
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
