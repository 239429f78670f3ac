#include "engine/state_pool.hpp"

#include <algorithm>
#include <utility>

namespace samebits {

void StatePool::forget() {
  const std::int64_t states = size();
  *this = {};
  grow(states);
}

std::int32_t StatePool::resume(const Key& key) {
  const std::int32_t saved = slots_.find(key).value();  // NOLINT(bugprone-unchecked-optional-access)
  const bool is_being_saved = slots_.is_held(saved);
  // It becomes the last to be taken. If it is taken all the same, it needs no copy.
  slots_.share(saved);
  slots_.release(saved);
  const std::int32_t state = slots_.take();
  if (state != saved) (is_being_saved ? copies_.after : copies_.before).push_back({saved, state});
  return state;
}

bool StatePool::is_on_its_way(std::int32_t state) const {
  return std::ranges::find(copies_.after, state, &StateCopy::to) != copies_.after.end();
}

void StatePool::save(std::int32_t state, const Key& key) {
  const std::int32_t saved = slots_.take();
  slots_.publish(saved, key);
  being_saved_.push_back(saved);
  copies_.after.push_back({state, saved});
}

StateCopies StatePool::end_step() {
  for (const std::int32_t saved : std::exchange(being_saved_, {})) slots_.release(saved);
  return std::exchange(copies_, {});
}

}  // namespace samebits
