#pragma once

#include <cstdint>
#include <vector>

#include "samebits/model.hpp"

namespace samebits {

// Tokens that reach a pass on the device, before the host has seen them. Steps keep the order of their
// sequences, so most take few copies.
class TokenFeed {
 public:
  void add(const Token* source, std::int64_t row);
  void queue(const TensorView& ids, Stream stream) const;

 private:
  // Neighbours, for evenly spaced rows.
  struct Run {
    const Token* source;
    std::int64_t row;
    std::int64_t count = 1;
    std::int64_t spacing = 1;
  };

  std::vector<Run> runs_;
};

}  // namespace samebits
