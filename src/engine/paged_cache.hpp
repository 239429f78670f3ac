#pragma once

#include <cstdint>

#include "models/decoder.hpp"
#include "models/storage.hpp"

namespace samebits {

// Keys and values for every layer, in pages. One page number serves all layers.
class PagedCache {
 public:
  static constexpr std::int64_t kPageSize = 64;

  // Room for `tokens` tokens.
  PagedCache(const Decoder& decoder, std::int64_t tokens);

  [[nodiscard]] std::int64_t pages() const { return pages_; }
  [[nodiscard]] const AttentionState& state() const { return state_; }

 private:
  std::int64_t pages_;
  Storage storage_;
  AttentionState state_;
};

}  // namespace samebits
