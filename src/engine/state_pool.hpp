// Which recurrent states belong to running sequences, and which were saved after a prefix. A running
// sequence takes the place of the saved state that has been idle longest.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/page_pool.hpp"
#include "engine/pass.hpp"

namespace samebits {

// To be made in order, before and after a step's pass.
struct StateCopies {
  std::vector<StateCopy> before;
  std::vector<StateCopy> after;
};

class StatePool {
 public:
  using Key = PagePool::Key;  // That of the prefix's last page.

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
  // A copy of a saved one.
  std::int32_t resume(const Key& key);
  // Whether that copy comes only after this step's pass, which makes the saved one.
  [[nodiscard]] bool is_on_its_way(std::int32_t state) const;
  // As it will be after this step's pass.
  void save(std::int32_t state, const Key& key);
  void release(std::int32_t state) { slots_.release(state); }

  StateCopies end_step();

 private:
  PagePool slots_{std::nullopt};
  StateCopies copies_;
  std::vector<std::int32_t> being_saved_;  // They are held through the step, so that nothing takes them.
};

}  // namespace samebits
