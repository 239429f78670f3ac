#include "engine/page_pool.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <ranges>
#include <utility>

namespace samebits {

void PagePool::grow(std::int64_t pages) {
  std::vector<Page> added(pages - size());
  std::iota(added.rbegin(), added.rend(), static_cast<Page>(size()));
  if (shuffle_seed_) std::ranges::shuffle(added, std::mt19937_64(*shuffle_seed_));
  entries_.resize(pages);
  for (Spare& spare : spare_) {
    auto own = added | std::views::filter([&](Page page) { return &spare_of(page) == &spare; });
    spare.blank.insert(spare.blank.begin(), own.begin(), own.end());
  }
}

std::int64_t PagePool::available() const {
  return std::transform_reduce(spare_.begin(), spare_.end(), std::int64_t{0}, std::plus(),
                               std::mem_fn(&Spare::size));
}

std::optional<Page> PagePool::find(const Key& key) const {
  const auto found = published_.find(key);
  return found == published_.end() ? std::nullopt : std::optional(found->second);
}

Page PagePool::take(std::optional<int> rank) {
  const auto room = [](const Spare& spare) { return std::pair(spare.size(), spare.blank.size()); };
  auto& [blank, idle] =
      rank && spare_[*rank].size() > 0 ? spare_[*rank] : *std::ranges::max_element(spare_, {}, room);
  const Page page = blank.empty() ? idle.front() : blank.back();
  if (blank.empty()) {
    published_.erase(entries_[page].key);
    idle.pop_front();
  } else {
    blank.pop_back();
  }
  entries_[page] = {.holders = 1};
  return page;
}

void PagePool::share(Page page) {
  if (entries_[page].holders++ == 0) spare_of(page).idle.erase(entries_[page].idle_place);
}

void PagePool::release(Page page) {
  Entry& entry = entries_[page];
  if (--entry.holders > 0) return;
  if (entry.key.empty()) {
    spare_of(page).blank.push_back(page);
  } else {
    std::list<Page>& idle = spare_of(page).idle;
    entry.idle_place = idle.insert(idle.end(), page);
  }
}

void PagePool::publish(Page page, const Key& key) {
  if (published_.emplace(key, page).second) entries_[page].key = key;
}

}  // namespace samebits
