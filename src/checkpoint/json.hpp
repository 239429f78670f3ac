// JSON from files that nobody has vouched for.
#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace samebits {

using Json = nlohmann::json;

// Refuses anything but an object, deep nesting and too many values. Messages start with `source`.
Json parse_json_object(std::span<const std::byte> text, const std::string& source);
// The same, for a file of at most 100 MB.
Json read_json_object(const std::filesystem::path& path);

// `value` as one short line of ASCII, for a message.
std::string brief(const Json& value);

}  // namespace samebits
