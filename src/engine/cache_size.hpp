#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/scheduler.hpp"
#include "samebits/engine.hpp"

namespace samebits {

// How many pages the cache should have: a fixed number, or enough for the requests.
class CacheSize {
 public:
  CacheSize(const EngineOptions& options, Device device, std::size_t bytes_per_token);

  // Refuses a request of this many positions if the cache, which now has `pages`, can never hold it.
  void check_fits(std::int64_t positions, std::int64_t pages) const;
  // Growing empties the cache, so it takes large steps.
  [[nodiscard]] std::int64_t wanted(const Scheduler::Demand& demand, std::int64_t pages) const;

 private:
  [[nodiscard]] std::int64_t most(std::int64_t pages) const;

  Device device_;
  std::int64_t page_size_;
  std::int64_t page_bytes_;
  std::int64_t fixed_;  // Or zero.
};

}  // namespace samebits
