// JSON from files that nobody has vouched for.
#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace samebits {

using Json = nlohmann::json;

// For a file of at most 100 MB. Refuses anything but an object, deep nesting and too many values.
Json read_json_object(const std::filesystem::path& path);

// Two of its steps, for a reader that builds no tree. Messages start with `source`.
std::string_view check_outline(std::span<const std::byte> bytes, std::size_t max_values,
                               const std::string& source);
[[noreturn]] void refuse_json(const Json::exception& error, const std::string& source);

// `value` as one short line of ASCII, for a message.
std::string brief(const Json& value);

}  // namespace samebits
