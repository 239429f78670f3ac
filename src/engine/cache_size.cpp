#include "engine/cache_size.hpp"

#include <algorithm>

#include "core/free_memory.hpp"
#include "core/portable.hpp"
#include "core/power_of_two.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

// A small gain is not worth emptying the cache.
std::int64_t grown(std::int64_t now, std::int64_t possible) {
  return possible >= now + ceil_div(now, 4) ? possible : now;
}

}  // namespace

CacheSize::CacheSize(const EngineOptions& options, Device device, const Costs& costs)
    : device_(device),
      costs_(costs),
      page_size_(options.page_size),
      max_streams_(options.max_streams),
      fixed_pages_(ceil_div(options.cache_tokens, page_size_)),
      host_budget_(device.is_cuda() ? 0 : static_cast<std::int64_t>(obtainable_bytes(device) / 2)) {}

std::int64_t CacheSize::budget(const CacheRoom& now) const {
  if (!device_.is_cuda()) return host_budget_;
  const auto obtainable = static_cast<std::int64_t>(obtainable_bytes(device_));
  return (obtainable + now.pages * costs_.page_bytes + now.states * costs_.state_bytes) / 5 * 4;
}

std::int64_t CacheSize::most_pages(const CacheRoom& now, std::int64_t states) const {
  constexpr std::int64_t kMaxTokens = 1 << 30;
  if (fixed_pages_ > 0) return fixed_pages_;
  const std::int64_t bytes = budget(now) - states * costs_.state_bytes;
  return std::clamp(bytes / std::max<std::int64_t>(costs_.page_bytes, 1), now.pages, kMaxTokens / page_size_);
}

void CacheSize::check_fits(std::int64_t positions, const CacheRoom& now) const {
  if (positions <= now.pages * page_size_) return;
  if (const std::int64_t room = most_pages(now, std::max<std::int64_t>(now.states, 1)) * page_size_;
      positions > room) {
    refuse("the prompt and max_tokens need {} tokens in the cache, but {} {}", positions,
           fixed_pages_ > 0 ? "cache_tokens is" : "there is memory for", room);
  }
}

CacheRoom CacheSize::wanted(const Scheduler::Demand& demand, const CacheRoom& now) const {
  constexpr std::int64_t kLeastTokens = 2048;
  CacheRoom room{std::max(fixed_pages_, now.pages),
                 costs_.state_bytes == 0 ? max_streams_ : std::max<std::int64_t>(now.states, 1)};
  if (demand.sequences > room.states) {
    // States take at most half of what the pages that must be there leave.
    const std::int64_t spare = budget(now) - std::max(room.pages, demand.largest) * costs_.page_bytes;
    room.states =
        grown(room.states,
              std::min({power_of_two(demand.sequences), max_streams_, spare / 2 / costs_.state_bytes}));
  }
  if (fixed_pages_ == 0 && demand.together > now.pages) {
    const std::int64_t roomy = power_of_two(std::max(demand.together, kLeastTokens / page_size_));
    const std::int64_t possible = std::min(roomy, most_pages(now, room.states));
    room.pages = demand.largest > now.pages ? std::max(possible, demand.largest) : grown(now.pages, possible);
  }
  return room;
}

}  // namespace samebits
