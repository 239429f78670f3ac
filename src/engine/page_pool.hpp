// Which pages of the cache are in use, and which hold a prefix that another request could reuse.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace samebits {

using Page = std::int32_t;

class PagePool {
 public:
  // Names a page's content: its tokens and all before them.
  using Key = std::string;

  // Page p lies on rank p % ranks.
  explicit PagePool(std::optional<std::uint64_t> shuffle_seed, int ranks = 1)
      : shuffle_seed_(shuffle_seed), spare_(ranks) {}

  [[nodiscard]] int ranks() const { return static_cast<int>(spare_.size()); }

  // Adds blank pages, up to this count.
  void grow(std::int64_t pages);

  [[nodiscard]] std::int64_t size() const { return std::ssize(entries_); }
  // Pages that nobody holds. Those with a key are taken last, the longest idle first.
  [[nodiscard]] std::int64_t available() const;
  [[nodiscard]] std::int64_t published() const { return std::ssize(published_); }
  [[nodiscard]] bool is_held(Page page) const { return entries_[page].holders > 0; }
  [[nodiscard]] std::optional<Page> find(const Key& key) const;

  // One must be available. It is from `rank` if that has one, and otherwise from the rank with most.
  Page take(std::optional<int> rank = {});
  // For a page from find().
  void share(Page page);
  void release(Page page);
  // Lets others find a page, unless one with the same key came first.
  void publish(Page page, const Key& key);

 private:
  struct Entry {
    int holders = 0;
    Key key;                               // Empty unless it is published.
    std::list<Page>::iterator idle_place;  // While it has a key and no holder.
  };

  // One rank's pages that nobody holds.
  struct Spare {
    std::vector<Page> blank;
    std::list<Page> idle;

    [[nodiscard]] std::int64_t size() const { return std::ssize(blank) + std::ssize(idle); }
  };

  Spare& spare_of(Page page) { return spare_[page % spare_.size()]; }

  std::optional<std::uint64_t> shuffle_seed_;
  std::vector<Entry> entries_;
  std::vector<Spare> spare_;
  std::unordered_map<Key, Page> published_;
};

}  // namespace samebits
