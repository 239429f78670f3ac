#include "engine/state_pool.hpp"

#include <utility>

namespace samebits {

void StatePool::forget() {
  const std::int64_t states = size();
  *this = {};
  grow(states);
}

std::int32_t StatePool::resume(const Key& key, CacheCopies& copies) {
  const std::int32_t saved = slots_.find(key).value();  // NOLINT(bugprone-unchecked-optional-access)
  const bool is_being_saved = slots_.is_held(saved);
  // It becomes the last to be taken. If it is taken all the same, it needs no copy.
  slots_.share(saved);
  slots_.release(saved);
  const std::int32_t state = slots_.take();
  if (state != saved)
    (is_being_saved ? copies.after : copies.before).push_back({CacheCopy::Of::state, saved, state});
  return state;
}

void StatePool::save(std::int32_t state, const Key& key, CacheCopies& copies) {
  const std::int32_t saved = slots_.take();
  slots_.publish(saved, key);
  being_saved_.push_back(saved);
  copies.after.push_back({CacheCopy::Of::state, state, saved});
}

void StatePool::end_step() {
  for (const std::int32_t saved : std::exchange(being_saved_, {})) slots_.release(saved);
}

}  // namespace samebits
