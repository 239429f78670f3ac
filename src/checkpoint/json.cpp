#include "checkpoint/json.hpp"

#include "checkpoint/file.hpp"
#include "core/float_environment.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

constexpr int kMaxDepth = 32;
constexpr std::size_t kMaxValues = 500'000;          // An index has one for each tensor.
constexpr std::size_t kMaxStringBytes = 10'000'000;  // The parser keeps several copies.
constexpr std::size_t kQuicklyParsedBytes = 1'000'000;

}  // namespace

// One quick pass that needs no memory. Parsed, small values take many times their text's size; and though the
// parser takes any depth, printing and copying a value recurse.
std::string_view check_outline(std::span<const std::byte> bytes, std::size_t max_values,
                               const std::string& source) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  std::int64_t depth = 0;
  std::size_t values = 0;
  bool in_string = false;
  std::size_t last_quote = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      in_string = !in_string;
      last_quote = i;
    }
    if (in_string) {
      if (i - last_quote > kMaxStringBytes)
        refuse("{} holds a string of over {} bytes", source, kMaxStringBytes);
      if (letter == '\\') ++i;
      continue;
    }
    const bool opens = letter == '[' || letter == '{';
    if (letter == ']' || letter == '}') --depth;
    if (opens && ++depth > kMaxDepth) refuse("{} is nested too deeply", source);
    if ((opens || letter == ',') && ++values > max_values)
      refuse("{} holds more than {} values", source, max_values);
  }
  // Of a short text, the parser names the very byte.
  if (depth > 0 && text.size() > kQuicklyParsedBytes)
    refuse("{} is not valid JSON: a bracket is never closed, as in a truncated file", source);
  return text;
}

void refuse_json(const Json::exception& error, const std::string& source) {
  if (const auto* syntax = dynamic_cast<const Json::parse_error*>(&error))
    refuse("{} is not valid JSON in UTF-8: it goes wrong at byte {}", source, syntax->byte);
  refuse("{} holds a number that is too large", source);
}

Json read_json_object(const std::filesystem::path& path) {
  constexpr std::size_t kMaxBytes = 100'000'000;
  const std::string source = path.string();
  const File file(path);
  if (file.size() > kMaxBytes) refuse("{} is larger than {} bytes", source, kMaxBytes);
  const std::vector<std::byte> content = file.read(0, file.size());
  const IeeeDefaults ieee;  // Parsing a number rounds it.
  Json value;
  try {
    value = Json::parse(check_outline(content, kMaxValues, source));
  } catch (const Json::exception& error) {
    refuse_json(error, source);
  }
  if (!value.is_object()) refuse("{} must hold a JSON object, not {}", source, brief(value));
  return value;
}

std::string brief(const Json& value) {
  constexpr std::size_t kMaxLength = 120;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

}  // namespace samebits
