#pragma once

#include <cstddef>
#include <cstdint>

#include "models/decoder.hpp"
#include "models/storage.hpp"

namespace samebits {

// Keys and values for every layer, in pages. One page number serves all layers.
class PagedCache {
 public:
  PagedCache(const Decoder& decoder, std::int64_t pages, std::int64_t page_size);

  static std::size_t bytes_per_token(const Decoder& decoder);

  [[nodiscard]] const AttentionState& state() const { return state_; }
  [[nodiscard]] std::size_t bytes() const { return storage_.bytes(); }

 private:
  Storage storage_;
  AttentionState state_;
};

}  // namespace samebits
