// Which recurrent states belong to running sequences, and which were saved after a prefix. A running
// sequence takes the place of the saved state that has been idle longest.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/page_pool.hpp"
#include "engine/pass.hpp"

namespace samebits {

class StatePool {
 public:
  using Key = PagePool::Key;  // That of the prefix's last page, which need not be full.

  void grow(std::int64_t states) { slots_.grow(states); }
  // Drops the saved ones. None may be running.
  void forget();

  [[nodiscard]] std::int64_t size() const { return slots_.size(); }
  [[nodiscard]] std::int64_t saved() const { return slots_.published(); }
  [[nodiscard]] bool has(const Key& key) const { return slots_.find(key).has_value(); }
  // For take(), resume() or save().
  [[nodiscard]] bool has_room() const { return slots_.available() > 0; }

  // With any content.
  std::int32_t take() { return slots_.take(); }
  // A copy of a saved one. That comes only after this step's pass, if that makes the saved one.
  std::int32_t resume(const Key& key, CacheCopies& copies);
  // As it will be after this step's pass.
  void save(std::int32_t state, const Key& key, CacheCopies& copies);
  void release(std::int32_t state) { slots_.release(state); }

  void end_step();

 private:
  PagePool slots_{std::nullopt};
  std::vector<std::int32_t> being_saved_;  // They are held through the step, so that nothing takes them.
};

}  // namespace samebits
