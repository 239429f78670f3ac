#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.hpp"

namespace samebits {

class Decoder;

// As docs/models.md defines it. Receipts store it, so it must never change.
std::string checkpoint_sha256(const Checkpoint& checkpoint);

// Knows which checkpoint, if any, a decoder's present weights are.
class WeightsHash {
 public:
  // Refuses if they are no checkpoint's.
  std::string of(const Decoder& decoder);
  // The decoder has just been updated with all of `checkpoint`.
  void follow(const Decoder& decoder, Checkpoint checkpoint);

 private:
  std::mutex mutex_;
  std::uint64_t version_ = 0;              // Of the weights that the rest is about.
  std::optional<Checkpoint> replacement_;  // Of the decoder's own.
  std::string hash_;                       // Empty until it is asked for.
};

}  // namespace samebits
