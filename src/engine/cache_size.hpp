#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "engine/scheduler.hpp"
#include "samebits/engine.hpp"

namespace samebits {

// How large the cache should be: as the options say, or enough for the requests.
class CacheSize {
 public:
  struct Costs {
    std::int64_t page_bytes = 0;
    std::int64_t state_bytes = 0;  // Zero without recurrent layers.
  };

  // What a new cache may take, on each of the ranks.
  static std::int64_t first_budget(Device device, const Ranks& ranks);
  // See EngineOptions::divide_cache.
  static bool should_divide(const EngineOptions& options, std::int64_t context_limit, std::int64_t budget,
                            const Costs& whole, const Costs& divided);

  CacheSize(const EngineOptions& options, std::int64_t streams, std::int64_t context_limit, Device device,
            const Ranks& ranks, const Costs& costs);

  // How many of these positions it could grow to hold.
  [[nodiscard]] std::int64_t room_for(std::int64_t positions, const CacheRoom& now) const;
  // Refuses a request of this many positions if the cache can never hold it.
  void check_fits(std::int64_t positions, const CacheRoom& now) const;
  // What it will never exceed.
  [[nodiscard]] const CacheRoom& largest() const { return largest_; }
  // Never less than `now`.
  [[nodiscard]] CacheRoom wanted(const Scheduler::Demand& demand, const CacheRoom& now) const;

 private:
  [[nodiscard]] std::int64_t roomy(std::int64_t pages) const;
  [[nodiscard]] std::int64_t wanted_states(const Scheduler::Demand& demand, const CacheRoom& now) const;
  [[nodiscard]] std::int64_t budget(const CacheRoom& now) const;
  [[nodiscard]] std::int64_t most_pages(const CacheRoom& now, std::int64_t states) const;

  Device device_;
  Costs costs_;
  std::int64_t page_size_;
  std::int64_t streams_;
  std::int64_t fixed_pages_;  // Or zero.
  // On the host it takes too long to find out for each request, and ranks would have to agree each time.
  std::optional<std::int64_t> fixed_budget_;
  CacheRoom largest_;
};

}  // namespace samebits
