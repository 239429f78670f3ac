#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace samebits::reference {

// The tokens of the row at `position`, without the -1 that fill its list.
inline std::vector<std::int64_t> expand_blocks(std::span<const std::int32_t> blocks, std::int64_t position,
                                               std::int64_t ratio) {
  const std::int64_t seen = std::max<std::int64_t>(position + 1, 0);
  const std::int64_t visible = seen / ratio;
  std::vector<std::int64_t> tokens;
  for (const std::int64_t block : blocks.first(std::min(std::ssize(blocks), visible))) {
    for (std::int64_t i = 0; i < ratio; ++i)
      tokens.push_back(block >= 0 && block < visible ? block * ratio + i : -1);
  }
  for (std::int64_t token = visible * ratio; token < seen; ++token) tokens.push_back(token);
  return tokens;
}

inline std::int64_t slot_of(std::int64_t token, std::span<const std::int32_t> own_pages,
                            std::int64_t page_size, std::int64_t pages) {
  if (token < 0 || token / page_size >= std::ssize(own_pages)) return -1;
  const std::int64_t page = own_pages[token / page_size];
  return page < 0 || page >= pages ? -1 : page * page_size + token % page_size;
}

}  // namespace samebits::reference
