#include "engine/cache_size.hpp"

#include <algorithm>
#include <bit>

#include "core/free_memory.hpp"
#include "core/portable.hpp"
#include "core/refuse.hpp"

namespace samebits {

CacheSize::CacheSize(const EngineOptions& options, Device device, std::size_t bytes_per_token)
    : device_(device),
      page_size_(options.page_size),
      page_bytes_(page_size_ * static_cast<std::int64_t>(bytes_per_token)),
      fixed_(ceil_div(options.cache_tokens, page_size_)) {}

std::int64_t CacheSize::most(std::int64_t pages) const {
  constexpr std::int64_t kMaxTokens = 1 << 30;
  if (fixed_ > 0) return fixed_;
  const std::int64_t obtainable = static_cast<std::int64_t>(obtainable_bytes(device_)) / page_bytes_;
  return std::clamp(device_.is_cuda() ? (obtainable + pages) * 4 / 5 : obtainable / 2, pages,
                    kMaxTokens / page_size_);
}

void CacheSize::check_fits(std::int64_t positions, std::int64_t pages) const {
  if (positions <= pages * page_size_) return;
  if (const std::int64_t room = most(pages) * page_size_; positions > room) {
    refuse("the prompt and max_tokens need {} tokens in the cache, but {} {}", positions,
           fixed_ > 0 ? "cache_tokens is" : "there is memory for", room);
  }
}

std::int64_t CacheSize::wanted(const Scheduler::Demand& demand, std::int64_t pages) const {
  constexpr std::int64_t kLeastTokens = 2048;
  if (fixed_ > 0) return fixed_;
  if (demand.together <= pages) return pages;
  const auto roomy =
      std::bit_ceil(static_cast<std::uint64_t>(std::max(demand.together, kLeastTokens / page_size_)));
  const std::int64_t possible = std::min(static_cast<std::int64_t>(roomy), most(pages));
  if (demand.largest > pages) return std::max(possible, demand.largest);
  return possible >= pages + ceil_div(pages, 4) ? possible : pages;
}

}  // namespace samebits
