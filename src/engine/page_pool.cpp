#include "engine/page_pool.hpp"

#include <algorithm>
#include <numeric>
#include <random>

namespace samebits {

void PagePool::grow(std::int64_t pages) {
  std::vector<Page> added(pages - size());
  std::iota(added.rbegin(), added.rend(), static_cast<Page>(size()));
  if (shuffle_seed_) std::ranges::shuffle(added, std::mt19937_64(*shuffle_seed_));
  entries_.resize(pages);
  blank_.insert(blank_.begin(), added.begin(), added.end());
}

std::optional<Page> PagePool::find(const Key& key) const {
  const auto found = published_.find(key);
  return found == published_.end() ? std::nullopt : std::optional(found->second);
}

Page PagePool::take() {
  const Page page = blank_.empty() ? idle_.front() : blank_.back();
  if (blank_.empty()) {
    published_.erase(entries_[page].key);
    idle_.pop_front();
  } else {
    blank_.pop_back();
  }
  entries_[page] = {.holders = 1};
  return page;
}

void PagePool::share(Page page) {
  if (entries_[page].holders++ == 0) idle_.erase(entries_[page].idle_place);
}

void PagePool::release(Page page) {
  Entry& entry = entries_[page];
  if (--entry.holders > 0) return;
  if (entry.key.empty()) {
    blank_.push_back(page);
  } else {
    entry.idle_place = idle_.insert(idle_.end(), page);
  }
}

void PagePool::publish(Page page, const Key& key) {
  if (published_.emplace(key, page).second) entries_[page].key = key;
}

}  // namespace samebits
