#include "engine/scheduler.hpp"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "core/portable.hpp"
#include "runtime/row_cache.hpp"

namespace samebits {
namespace {

// What a first page follows. It starts unlike any page's key, so no salt can stand in for a prefix.
PagePool::Key root_key(const std::string& salt) {
  Sha256 hash;
  hash.add(std::as_bytes(std::span(salt)));
  return "salt" + hash.digest();
}

}  // namespace

Scheduler::Scheduler(const EngineOptions& options, const PassShape& capacity, const Ranks& ranks,
                     const StallBound::Costs& costs, bool is_recurrent, const DraftCosts& draft_costs,
                     Division division)
    : capacity_(capacity),
      ranks_(ranks),
      page_size_(options.page_size),
      draft_tokens_(options.draft_tokens),
      draft_costs_(options.adapt_drafts ? std::optional(draft_costs) : std::nullopt),
      has_drafter_(options.draft_head || options.draft_model),
      reuse_prefixes_(options.reuse_prefixes),
      saves_states_(options.reuse_prefixes && is_recurrent),
      max_stall_(options.max_stall),
      costs_(costs),
      shuffle_seed_(options.shuffle_pages),
      pool_(shuffle_seed_, division == Division::pages ? ranks.size() : 1) {}

std::int64_t Scheduler::pages_for(std::int64_t positions) const { return ceil_div(positions, page_size_); }

std::int64_t Scheduler::offered(const Sequence& sequence) const {
  const std::int64_t length = sequence.prompt_length();
  if (!saves_states_ || length <= page_size_) return (length - 1) / page_size_ * page_size_;
  return (length - kLeastRowsPastSave) / kSaveSpacing * kSaveSpacing;
}

std::int64_t Scheduler::missing_pages(const Sequence& sequence) const {
  return std::max<std::int64_t>(pages_for(sequence.known()) - std::ssize(sequence.residence.pages), 0);
}

void Scheduler::add_to(EngineStats& stats) const {
  stats.preemptions = preemptions_;
  stats.running = std::ssize(running_);
  stats.waiting = std::ssize(waiting_);
  stats.cache_tokens = pool_.size() * page_size_;
  stats.used_tokens = (pool_.size() - pool_.available()) * page_size_;
  stats.saved_states = states_.saved();
}

Scheduler::Demand Scheduler::demand() const {
  Demand demand{.saves = states_.saved()};
  for (const std::list<Sequence>* queue : {&running_, &waiting_}) {
    for (auto sequence = queue->begin(); sequence != queue->end() && demand.sequences < capacity_.pieces;
         ++sequence, ++demand.sequences) {
      demand.largest = std::max(demand.largest, pages_for(sequence->longest()));
      // One rank may have to hold them all.
      demand.together += pages_for(sequence->longest()) * pool_.ranks();
      if (saves_states_ && sequence->residence.model.cached < offered(*sequence)) demand.saves += 2;
    }
  }
  return demand;
}

void Scheduler::add(Sequence sequence) {
  sequence.acceptance = last_acceptance_;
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
  if (has_drafter_) last_acceptance_ = found->acceptance;
  evict(*found);
  out.splice(out.end(), queue, found);
}

void Scheduler::grow(const CacheRoom& to) {
  pool_.grow(to.pages);
  states_.grow(to.states);
}

void Scheduler::restart() {
  while (!running_.empty()) preempt_youngest();
  PagePool blank(shuffle_seed_, pool_.ranks());
  blank.grow(pool_.size());
  pool_ = std::move(blank);
  states_.forget();
  copies_ = {};
  being_published_.clear();
}

const PagePool::Key& Scheduler::key_of(Sequence& sequence, std::int64_t page) const {
  std::vector<PagePool::Key>& keys = sequence.page_keys;
  while (std::ssize(keys) <= page) {
    Sha256 hash;
    const PagePool::Key before = keys.empty() ? root_key(sequence.request().cache_salt) : keys.back();
    hash.add(std::as_bytes(std::span(before)));
    hash.add(std::as_bytes(std::span(sequence.tokens()).subspan(keys.size() * page_size_, page_size_)));
    keys.push_back(hash.digest());
  }
  return keys[page];
}

PagePool::Key Scheduler::key_up_to(Sequence& sequence, std::int64_t length) const {
  const std::int64_t full = length / page_size_;
  PagePool::Key key = full == 0 ? root_key(sequence.request().cache_salt) : key_of(sequence, full - 1);
  const auto rest = std::span(sequence.tokens()).subspan(full * page_size_, length % page_size_);
  return key.append(reinterpret_cast<const char*>(rest.data()), rest.size_bytes());
}

void Scheduler::extend(Sequence& sequence, std::int64_t positions) {
  std::vector<Page>& pages = sequence.residence.pages;
  while (std::ssize(pages) < pages_for(positions)) {
    pages.push_back(pages.empty()
                        ? pool_.take()
                        : pool_.take(rank_for_page(pages[0], std::ssize(pages) * page_size_, pool_.ranks())));
  }
}

void Scheduler::evict(Sequence& sequence) {
  // The last page first, which is then the first to be overwritten: it is of no use without the others.
  for (const Page page : std::views::reverse(sequence.residence.pages)) pool_.release(page);
  if (sequence.residence.state >= 0) states_.release(sequence.residence.state);
  sequence.residence = {};
}

void Scheduler::preempt_youngest() {
  evict(running_.back());
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  ++preemptions_;
}

bool Scheduler::plan_drafts() {
  if (draft_tokens_ == 0) return false;
  std::vector<std::int64_t> counts(running_.size(), draft_tokens_);
  if (draft_costs_) {
    std::vector<double> chances;
    std::int64_t cached = 0;
    for (const Sequence& sequence : running_) {
      chances.push_back(sequence.request().masks ? 0 : sequence.acceptance.chance());
      cached += sequence.known();
    }
    draft_costs_->cache_seconds =
        static_cast<double>(cached * costs_.token_bytes) / Work::kCacheBytesPerSecond;
    counts = count_drafts(chances, draft_tokens_, *draft_costs_);
  }
  auto count = counts.begin();
  for (Sequence& sequence : running_) sequence.wanted_drafts = *count++;
  return std::ranges::any_of(running_, &Sequence::wanted_drafts);
}

bool Scheduler::must_preempt() const {
  std::int64_t missing = 0;
  for (const Sequence& sequence : running_) missing += missing_pages(sequence);
  return missing > pool_.available();
}

bool Scheduler::make_room(Sequence& sequence) {
  while (missing_pages(sequence) > pool_.available()) {
    const bool is_youngest = &running_.back() == &sequence;
    preempt_youngest();
    if (is_youngest) return false;
  }
  extend(sequence, sequence.known());
  return true;
}

std::vector<Page> Scheduler::find_prefix(Sequence& sequence) const {
  std::vector<Page> found;
  while (reuse_prefixes_ && std::ssize(found) < sequence.reusable() / page_size_) {
    const std::optional<Page> page = pool_.find(key_of(sequence, std::ssize(found)));
    if (!page) break;
    found.push_back(*page);
  }
  return found;
}

std::int64_t Scheduler::find_saved(Sequence& sequence, std::int64_t pages) const {
  const std::int64_t most = std::min(sequence.reusable(), (pages + 1) * page_size_ - 1);
  for (std::int64_t length = most - most % kSaveSpacing; length > 0; length -= kSaveSpacing) {
    const PagePool::Key key = key_up_to(sequence, length);
    if (states_.has(key) && pool_.find(key)) return length;
  }
  return 0;
}

Page Scheduler::copy_of(Page page) {
  // It becomes the last to be taken. If it is taken all the same, it needs no copy.
  pool_.share(page);
  pool_.release(page);
  const Page own = pool_.take();
  const bool is_written = std::ranges::find(being_published_, page) == being_published_.end();
  if (own != page) (is_written ? copies_.before : copies_.after).push_back({CacheCopy::Of::page, page, own});
  return own;
}

bool Scheduler::is_on_its_way(Sequence& sequence, std::int64_t page) {
  return reuse_prefixes_ && std::ranges::any_of(running_, [&](Sequence& other) {
           const std::int64_t length = std::min((page + 1) * page_size_, offered(other));
           return other.residence.published <= page && page * page_size_ < length &&
                  length <= sequence.reusable() && key_up_to(other, length) == key_up_to(sequence, length);
         });
}

bool Scheduler::admit_next() {
  if (std::ssize(running_) == capacity_.pieces || !states_.has_room()) return false;
  Sequence& sequence = waiting_.front();
  std::vector<Page> reused = find_prefix(sequence);
  const std::int64_t shared = std::ssize(reused);
  if (is_on_its_way(sequence, shared)) return false;
  // Recurrent layers can go on only from a saved state.
  const std::int64_t length = saves_states_ ? find_saved(sequence, shared) : shared * page_size_;
  reused.resize(length / page_size_);
  const std::int64_t held = std::ranges::count_if(reused, [this](Page page) { return pool_.is_held(page); });
  if (pages_for(sequence.known()) - held > pool_.available()) return false;

  for (const Page page : reused) pool_.share(page);
  const Reach reach{length, length};
  Residence& residence = sequence.residence;
  residence = {.pages = std::move(reused),
               .model = reach,
               .drafter = reach,
               .published = length < offered(sequence) ? length / page_size_ : pages_for(length)};
  if (saves_states_ && length > 0) {
    const PagePool::Key key = key_up_to(sequence, length);
    residence.state = states_.resume(key, copies_);
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    if (length % page_size_ > 0) residence.pages.push_back(copy_of(pool_.find(key).value()));
  } else {
    residence.state = states_.take();
  }
  // Where it parts from another prompt, a third is likely to. Its own end is where a chat goes on.
  if (saves_states_) residence.saves = {std::min(shared * page_size_, offered(sequence)), offered(sequence)};
  sequence.note_reuse(reach.cached);
  sequence.wanted_drafts = draft_costs_ ? 0 : draft_tokens_;
  extend(sequence, sequence.known());
  running_.splice(running_.end(), waiting_, waiting_.begin());
  return true;
}

std::optional<std::int64_t> Scheduler::next_save(Sequence& sequence) const {
  for (const std::int64_t length : sequence.residence.saves) {
    if (length > sequence.residence.model.cached && states_.has_room() &&
        !states_.has(key_up_to(sequence, length)))
      return length;
  }
  return std::nullopt;
}

void Scheduler::publish(Sequence& sequence, std::int64_t end) {
  Residence& residence = sequence.residence;
  // Recurrent layers have no use for what lies past the last saved state.
  const std::int64_t limit = saves_states_ ? offered(sequence) : std::numeric_limits<std::int64_t>::max();
  for (; reuse_prefixes_ && residence.published * page_size_ < limit; ++residence.published) {
    const std::int64_t length = std::min((residence.published + 1) * page_size_, limit);
    if (length > std::min(end, std::ssize(sequence.tokens()))) return;
    const Page page = residence.pages[residence.published];
    pool_.publish(page, key_up_to(sequence, length));
    if (length % page_size_ > 0) being_published_.push_back(page);
  }
}

void Scheduler::take_turn(Sequence& sequence, std::int64_t later, Budget& budget, std::vector<Turn>& turns) {
  Residence& residence = sequence.residence;
  sequence.collect_masks(ranks_);
  if (sequence.ready() == residence.model.cached) return;
  const std::int64_t rows = std::max<std::int64_t>(budget.rows - later, 1);
  const std::int64_t outputs = std::max<std::int64_t>(budget.outputs - later, 1);
  const std::optional<std::int64_t> save = next_save(sequence);
  const bool stops_to_save = save && *save + kMostRowsPastSave < sequence.ready();
  const std::int64_t wanted = std::min({stops_to_save ? *save : sequence.ready(),
                                        residence.model.cached + rows, sequence.next_output() + outputs});
  Turn turn{&sequence, budget.stall.take(sequence, wanted - residence.model.cached), 0};
  const std::int64_t end = residence.model.cached + turn.count;
  if (turn.count == 1 && end == std::ssize(sequence.tokens()) && !sequence.request().masks) {
    // No sequence loses its pages to a guess.
    const std::int64_t spare_pages = std::max<std::int64_t>(pool_.available() - later, 0);
    const std::int64_t reach =
        std::min((std::ssize(residence.pages) + spare_pages) * page_size_, sequence.longest());
    turn.draft_room = std::min({sequence.wanted_drafts, rows - 1, outputs - 1, reach - end});
    extend(sequence, end + turn.draft_room);
  }
  budget.rows -= turn.count + turn.draft_room;
  budget.outputs -= std::max<std::int64_t>(end - sequence.next_output(), 0) + turn.draft_room;
  publish(sequence, end);  // Each layer writes the whole step's keys before any row reads them.
  residence.saving = save <= end ? save : std::nullopt;
  if (residence.saving) states_.save(residence.state, key_up_to(sequence, *residence.saving), copies_);
  turns.push_back(std::move(turn));
}

Schedule Scheduler::next_step(std::int64_t most_rows) {
  plan_drafts();
  std::vector<Turn> turns;
  Budget budget{most_rows, capacity_.outputs, StallBound(max_stall_, costs_, running_)};
  const auto has_room = [&] { return budget.rows > 0 && budget.outputs > 0; };
  const std::int64_t preemptions_before = preemptions_;
  std::int64_t seen = 0;
  for (auto sequence = running_.begin(); sequence != running_.end() && has_room(); ++sequence) {
    if (!make_room(*sequence)) break;
    take_turn(*sequence, std::ssize(running_) - ++seen, budget, turns);
  }
  while (preemptions_ == preemptions_before && !waiting_.empty() && has_room() &&
         budget.stall.has_room(waiting_.front())) {
    const std::size_t late_copies = copies_.after.size();
    if (!admit_next()) break;
    // One that goes on from what this step computes starts with the next.
    if (copies_.after.size() == late_copies) take_turn(running_.back(), 0, budget, turns);
  }
  // Attention starts with a step's last rows. With the longest requests there, short ones fill its tail.
  std::ranges::stable_sort(turns, {}, [](const Turn& turn) {
    return std::pair(turn.count > 1, turn.sequence->residence.model.cached + turn.count);
  });
  states_.end_step();
  being_published_.clear();
  return {std::move(turns), std::exchange(copies_, {})};
}

}  // namespace samebits
