#include "engine/scheduler.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/portable.hpp"

namespace samebits {

Scheduler::Scheduler(const EngineOptions& options, const PassShape& capacity)
    : capacity_(capacity),
      page_size_(options.page_size),
      draft_tokens_(options.draft_tokens),
      reuse_prefixes_(options.reuse_prefixes),
      shuffle_seed_(options.shuffle_pages),
      pool_(shuffle_seed_) {}

std::int64_t Scheduler::pages_for(std::int64_t positions) const { return ceil_div(positions, page_size_); }

Scheduler::Demand Scheduler::demand() const {
  Demand demand;
  for (const std::list<Sequence>* queue : {&running_, &waiting_}) {
    for (auto sequence = queue->begin(); sequence != queue->end() && demand.sequences < capacity_.pieces;
         ++sequence, ++demand.sequences) {
      demand.largest = std::max(demand.largest, pages_for(sequence->longest()));
      demand.together += pages_for(sequence->longest());
    }
  }
  return demand;
}

void Scheduler::add(Sequence sequence) {
  const auto added = waiting_.insert(waiting_.end(), std::move(sequence));
  by_id_.emplace(added->id(), added);
}

Sequence* Scheduler::find(RequestId id) {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : &*found->second;
}

void Scheduler::remove(const Sequence& sequence, std::list<Sequence>& out) {
  std::list<Sequence>& queue = sequence.residence.pages.empty() ? waiting_ : running_;
  const auto found = by_id_.extract(sequence.id()).mapped();
  evict(*found);
  out.splice(out.end(), queue, found);
}

void Scheduler::grow(const CacheRoom& to) {
  pool_.grow(to.pages);
  for (std::int64_t state = room().states; state < to.states; ++state)
    free_states_.insert(free_states_.begin(), static_cast<std::int32_t>(state));
}

void Scheduler::restart() {
  while (!running_.empty()) preempt_youngest();
  PagePool blank(shuffle_seed_);
  blank.grow(pool_.size());
  pool_ = std::move(blank);
}

const PagePool::Key& Scheduler::key_of(Sequence& sequence, std::int64_t page) const {
  std::vector<PagePool::Key>& keys = sequence.page_keys;
  while (std::ssize(keys) <= page) {
    Sha256 hash;
    if (!keys.empty()) hash.add(std::as_bytes(std::span(keys.back())));
    hash.add(std::as_bytes(std::span(sequence.tokens()).subspan(keys.size() * page_size_, page_size_)));
    keys.push_back(hash.digest());
  }
  return keys[page];
}

void Scheduler::extend(Sequence& sequence, std::int64_t positions) {
  std::vector<Page>& pages = sequence.residence.pages;
  while (std::ssize(pages) < pages_for(positions)) pages.push_back(pool_.take());
}

void Scheduler::evict(Sequence& sequence) {
  // The last page first, which is then the first to be overwritten: it is of no use without the others.
  for (const Page page : std::views::reverse(sequence.residence.pages)) pool_.release(page);
  if (sequence.residence.state >= 0) free_states_.push_back(sequence.residence.state);
  sequence.residence = {};
}

void Scheduler::preempt_youngest() {
  evict(running_.back());
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  ++preemptions_;
}

bool Scheduler::make_room(Sequence& sequence) {
  while (pages_for(sequence.known()) - std::ssize(sequence.residence.pages) > pool_.available()) {
    const bool is_youngest = &running_.back() == &sequence;
    preempt_youngest();
    if (is_youngest) return false;
  }
  extend(sequence, sequence.known());
  return true;
}

bool Scheduler::admit_next() {
  if (free_states_.empty()) return false;
  Sequence& sequence = waiting_.front();
  std::vector<Page> reused;
  while (reuse_prefixes_ && std::ssize(reused) < sequence.reusable() / page_size_) {
    const std::optional<Page> page = pool_.find(key_of(sequence, std::ssize(reused)));
    if (!page) break;
    reused.push_back(*page);
  }
  const std::int64_t held = std::ranges::count_if(reused, [this](Page page) { return pool_.is_held(page); });
  if (pages_for(sequence.known()) - held > pool_.available()) return false;

  for (const Page page : reused) pool_.share(page);
  const std::int64_t cached = std::ssize(reused) * page_size_;
  sequence.residence = {.pages = reused,
                        .state = free_states_.back(),
                        .model = {cached},
                        .drafter = {cached},
                        .published = std::ssize(reused)};
  free_states_.pop_back();
  sequence.note_reuse(cached);
  extend(sequence, sequence.known());
  running_.splice(running_.end(), waiting_, waiting_.begin());
  return true;
}

Turn Scheduler::take_turn(Sequence& sequence, std::int64_t later, Budget& budget) {
  Residence& residence = sequence.residence;
  const std::int64_t rows = std::max<std::int64_t>(budget.rows - later, 1);
  const std::int64_t outputs = std::max<std::int64_t>(budget.outputs - later, 1);
  const std::int64_t end =
      std::min({sequence.known(), residence.model.cached + rows, sequence.next_output() + outputs});
  Turn turn{&sequence, end - residence.model.cached, 0};
  if (turn.count == 1 && end == std::ssize(sequence.tokens())) {
    // No sequence loses its pages to a guess.
    const std::int64_t spare_pages = std::max<std::int64_t>(pool_.available() - later, 0);
    const std::int64_t reach =
        std::min((std::ssize(residence.pages) + spare_pages) * page_size_, sequence.longest());
    turn.draft_room = std::min({draft_tokens_, rows - 1, outputs - 1, reach - end});
    extend(sequence, end + turn.draft_room);
  }
  budget.rows -= turn.count + turn.draft_room;
  budget.outputs -= std::max<std::int64_t>(end - sequence.next_output(), 0) + turn.draft_room;
  // Each layer writes the whole step's keys before any row reads them.
  for (; reuse_prefixes_ && residence.published < end / page_size_; ++residence.published)
    pool_.publish(residence.pages[residence.published], key_of(sequence, residence.published));
  return turn;
}

std::vector<Turn> Scheduler::next_step(std::int64_t most_rows) {
  std::vector<Turn> turns;
  Budget budget{most_rows, capacity_.outputs};
  const auto has_room = [&] {
    return budget.rows > 0 && budget.outputs > 0 && std::ssize(turns) < capacity_.pieces;
  };
  const std::int64_t preemptions_before = preemptions_;
  for (auto sequence = running_.begin(); sequence != running_.end() && has_room(); ++sequence) {
    if (!make_room(*sequence)) break;
    turns.push_back(take_turn(*sequence, std::ssize(running_) - std::ssize(turns) - 1, budget));
  }
  while (preemptions_ == preemptions_before && !waiting_.empty() && has_room() && admit_next())
    turns.push_back(take_turn(running_.back(), 0, budget));
  // Attention starts with a step's last rows. With the longest requests there, short ones fill its tail.
  std::ranges::stable_sort(turns, {}, [](const Turn& turn) {
    return std::pair(turn.count > 1, turn.sequence->residence.model.cached + turn.count);
  });
  return turns;
}

}  // namespace samebits
