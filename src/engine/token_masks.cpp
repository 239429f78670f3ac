#include <mutex>
#include <utility>

#include "samebits/engine.hpp"

namespace samebits {

struct TokenMasks::Queue {
  std::mutex mutex;
  std::vector<Mask> masks;
};

TokenMasks::TokenMasks() : queue_(std::make_shared<Queue>()) {}

void TokenMasks::put(Mask mask) const {
  const std::scoped_lock lock(queue_->mutex);
  queue_->masks.push_back(std::move(mask));
}

std::vector<TokenMasks::Mask> TokenMasks::take() const {
  const std::scoped_lock lock(queue_->mutex);
  return std::exchange(queue_->masks, {});
}

}  // namespace samebits
