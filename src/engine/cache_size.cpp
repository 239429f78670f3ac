#include "engine/cache_size.hpp"

#include <algorithm>

#include "core/free_memory.hpp"
#include "core/portable.hpp"
#include "core/power_of_two.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kLeastTokens = 2048;
constexpr std::int64_t kMaxTokens = 1 << 30;
// Between these, there may be a saved state for each stream.
constexpr std::int64_t kLeastSavedStates = 16;
constexpr std::int64_t kMostSavedStates = 256;

// The rest of a GPU is for activations, logits and graphs, which also grow with the work.
std::int64_t part_for_cache(std::int64_t all) {
  constexpr std::int64_t kLeastRest = 1 << 30;
  return all - std::max(all / 5, std::min(all / 2, kLeastRest));
}

}  // namespace

std::int64_t CacheSize::first_budget(Device device, const Ranks& ranks) {
  const auto obtainable = static_cast<std::int64_t>(ranks.obtainable_bytes(device));
  return ranks.least(device.is_cuda() ? part_for_cache(obtainable) : obtainable / 2);
}

bool CacheSize::should_divide(const EngineOptions& options, std::int64_t context_limit, std::int64_t budget,
                              const Costs& whole, const Costs& divided) {
  const std::int64_t pages =
      ceil_div(options.cache_tokens > 0 ? options.cache_tokens : context_limit, options.page_size);
  return options.divide_cache.value_or(divided.page_bytes < whole.page_bytes &&
                                       pages * whole.page_bytes + whole.state_bytes > budget);
}

CacheSize::CacheSize(const EngineOptions& options, std::int64_t streams, std::int64_t context_limit,
                     Device device, const Ranks& ranks, const Costs& costs)
    : device_(device),
      costs_(costs),
      page_size_(options.page_size),
      streams_(streams),
      fixed_pages_(ceil_div(options.cache_tokens, page_size_)),
      largest_{fixed_pages_, streams} {
  if (!device.is_cuda() || ranks.size() > 1) fixed_budget_ = first_budget(device, ranks);
  if (options.reuse_prefixes && costs.state_bytes > 0)
    largest_.states += std::clamp(streams, kLeastSavedStates, kMostSavedStates);
  if (fixed_pages_ > 0) return;
  const std::int64_t installed = ranks.least(static_cast<std::int64_t>(installed_bytes(device)));
  largest_.pages = std::min({roomy(streams * ceil_div(context_limit, page_size_)), kMaxTokens / page_size_,
                             installed / std::max<std::int64_t>(costs_.page_bytes, 1)});
}

std::int64_t CacheSize::roomy(std::int64_t pages) const {
  return power_of_two(std::max(pages, kLeastTokens / page_size_));
}

std::int64_t CacheSize::budget(const CacheRoom& now) const {
  if (fixed_budget_) return *fixed_budget_;
  const auto obtainable = static_cast<std::int64_t>(obtainable_bytes(device_));
  return part_for_cache(obtainable + now.pages * costs_.page_bytes + now.states * costs_.state_bytes);
}

std::int64_t CacheSize::most_pages(const CacheRoom& now, std::int64_t states) const {
  if (fixed_pages_ > 0) return fixed_pages_;
  const std::int64_t bytes = budget(now) - states * costs_.state_bytes;
  return std::clamp(bytes / std::max<std::int64_t>(costs_.page_bytes, 1), now.pages, largest_.pages);
}

std::int64_t CacheSize::room_for(std::int64_t positions, const CacheRoom& now) const {
  if (positions <= now.pages * page_size_) return positions;
  return std::min(positions, most_pages(now, std::max<std::int64_t>(now.states, 1)) * page_size_);
}

void CacheSize::check_fits(std::int64_t positions, const CacheRoom& now) const {
  if (const std::int64_t room = room_for(positions, now); positions > room) {
    refuse("the prompt and max_tokens need {} tokens in the cache, but {} {}", positions,
           fixed_pages_ > 0 ? "cache_tokens is" : "there is memory for", room);
  }
}

std::int64_t CacheSize::wanted_states(const Scheduler::Demand& demand, const CacheRoom& now) const {
  if (costs_.state_bytes == 0) return largest_.states;
  const std::int64_t least = std::max<std::int64_t>(now.states, 1);
  const std::int64_t most_saves = largest_.states - streams_;
  if (demand.sequences + std::min(demand.saves, most_saves) <= least) return least;
  const std::int64_t bytes = budget(now);
  const std::int64_t running = std::min(power_of_two(demand.sequences), streams_);
  const std::int64_t saves =
      demand.saves == 0 ? 0
                        : std::min({power_of_two(demand.saves), most_saves, bytes / 8 / costs_.state_bytes});
  // States take at most half of what the pages that must be there leave.
  const std::int64_t spare = bytes - std::max({fixed_pages_, now.pages, demand.largest}) * costs_.page_bytes;
  return std::max(std::min(running + saves, spare / 2 / costs_.state_bytes), least);
}

CacheRoom CacheSize::wanted(const Scheduler::Demand& demand, const CacheRoom& now) const {
  CacheRoom room{std::max(fixed_pages_, now.pages), wanted_states(demand, now)};
  if (fixed_pages_ == 0 && demand.together > now.pages)
    room.pages = std::max(std::min(roomy(demand.together), most_pages(now, room.states)), demand.largest);
  return room;
}

}  // namespace samebits
