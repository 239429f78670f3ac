#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"

namespace samebits {

// Eighths of the ids. At first all are wanted.
struct VocabularyParts {
  static constexpr std::size_t kCount = 8;

  static std::int64_t size(std::int64_t vocabulary) {
    return round_up(ceil_div(vocabulary, std::int64_t{kCount}), 128);
  }

  std::bitset<kCount> wanted = std::bitset<kCount>().set();
};

}  // namespace samebits
