// The entries of a safetensors header, one at a time. As a tree, a large header would take ten times its
// size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace samebits {

// A field is empty if the entry lacks it, or has something else under its name.
struct HeaderEntry {
  using Sizes = std::optional<std::vector<std::int64_t>>;

  std::string name;
  std::optional<std::string> dtype;
  Sizes shape;
  Sizes data_offsets;
};

// In the header's order, and without its metadata. Refuses as read_json_object() does.
void for_each_header_entry(std::span<const std::byte> header, const std::string& source,
                           const std::function<void(const HeaderEntry&)>& visit);

}  // namespace samebits
