// Which sequences take part in the next step, with how many tokens, and in which pages. The oldest come
// first. When pages run out, the youngest gives up its own, and is recomputed later.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/page_pool.hpp"
#include "engine/pass_arrays.hpp"
#include "engine/sequence.hpp"
#include "engine/stall_bound.hpp"
#include "engine/state_pool.hpp"
#include "runtime/layout.hpp"

namespace samebits {

// A sequence's part in a step.
struct Turn {
  Sequence* sequence;
  std::int64_t count;       // Of its known tokens.
  std::int64_t draft_room;  // How many drafts may follow them.
  std::vector<Token> drafts;
};

struct Schedule {
  std::vector<Turn> turns;  // Those that decode come first.
  CacheCopies copies;
};

struct CacheRoom {
  std::int64_t pages = 0;
  std::int64_t states = 0;  // A running sequence holds one. The others may be saved ones.

  friend bool operator==(const CacheRoom&, const CacheRoom&) = default;
};

class Scheduler {
 public:
  // A recurrent state is saved a little before a prompt's end, which a chat template may rewrite. The pass
  // need not stop there, as it can leave the rest as drafts.
  static constexpr std::int64_t kLeastRowsPastSave = 8;
  static constexpr std::int64_t kSaveSpacing = 4;
  static constexpr std::int64_t kMostRowsPastSave = kLeastRowsPastSave + kSaveSpacing - 1;

  // `capacity` bounds a step's pieces and outputs.
  Scheduler(const EngineOptions& options, const PassShape& capacity, const Ranks& ranks,
            const StallBound::Costs& costs, bool is_recurrent, const DraftCosts& draft_costs,
            Division division);

  [[nodiscard]] bool empty() const { return running_.empty() && waiting_.empty(); }
  [[nodiscard]] std::size_t size() const { return by_id_.size(); }
  [[nodiscard]] CacheRoom room() const { return {pool_.size(), states_.size()}; }
  void add_to(EngineStats& stats) const;

  struct Demand {
    std::int64_t largest = 0;    // The pages that any one sequence can come to need.
    std::int64_t together = 0;   // And those that the first few can, which would run together.
    std::int64_t sequences = 0;  // How many those are.
    std::int64_t saves = 0;      // The states that are saved, and those that these could save.
  };
  [[nodiscard]] Demand demand() const;

  void add(Sequence sequence);
  // Null if there is none. A sequence stays at its address until it is removed.
  Sequence* find(RequestId id);
  // Frees its pages, and moves it to the end of `out`.
  void remove(const Sequence& sequence, std::list<Sequence>& out);
  void grow(const CacheRoom& to);
  // Forgets all that the cache holds.
  void restart();

  // Sets each running sequence's wanted_drafts, and returns whether any wants one.
  bool plan_drafts();
  // Whether the next step would take a sequence's pages away.
  [[nodiscard]] bool must_preempt() const;
  // It has turns, unless all sequences wait for masks or end with the step in flight. Others may reuse the
  // pages that these turns fill, even in the same step, so a step that fails to run calls for restart().
  Schedule next_step(std::int64_t most_rows);
  // Offers the pages that it will have filled up to `end`, but none with a token that is only anticipated.
  void publish(Sequence& sequence, std::int64_t end);

 private:
  struct Budget {
    std::int64_t rows;
    std::int64_t outputs;
    StallBound stall;
  };

  [[nodiscard]] std::int64_t pages_for(std::int64_t positions) const;
  // How much of its prompt others could reuse: up to its last save, or else the full pages before its last
  // token, whose logits every request needs.
  [[nodiscard]] std::int64_t offered(const Sequence& sequence) const;
  // Those that it lacks for its known tokens.
  [[nodiscard]] std::int64_t missing_pages(const Sequence& sequence) const;
  const PagePool::Key& key_of(Sequence& sequence, std::int64_t page) const;
  // Of the page that holds the last of its first `length` tokens, as far as that one.
  PagePool::Key key_up_to(Sequence& sequence, std::int64_t length) const;
  void extend(Sequence& sequence, std::int64_t positions);
  void evict(Sequence& sequence);
  void preempt_youngest();
  // Whether it still runs.
  bool make_room(Sequence& sequence);
  // The published pages that it starts with.
  std::vector<Page> find_prefix(Sequence& sequence) const;
  // The longest start of it that has a saved state, given that many published full pages.
  std::int64_t find_saved(Sequence& sequence, std::int64_t pages) const;
  // A page of its own that starts as this published one does.
  Page copy_of(Page page);
  // Whether a running sequence is yet to compute that page of this one's, for its own prompt.
  bool is_on_its_way(Sequence& sequence, std::int64_t page);
  // Whether the first waiting sequence now runs.
  bool admit_next();
  // Of the lengths at which it would save its state, the first that is still to do.
  std::optional<std::int64_t> next_save(Sequence& sequence) const;
  // Leaves a row for each of the `later` sequences, if it can. It adds no turn if this one has to wait.
  void take_turn(Sequence& sequence, std::int64_t later, Budget& budget, std::vector<Turn>& turns);

  PassShape capacity_;
  const Ranks& ranks_;
  std::int64_t page_size_;
  std::int64_t draft_tokens_;
  std::optional<DraftCosts> draft_costs_;  // If it adapts the drafts.
  bool has_drafter_;
  // A drafter is much alike on all texts, so a request goes on from the last one's.
  Acceptance last_acceptance_;
  bool reuse_prefixes_;
  bool saves_states_;
  double max_stall_;
  StallBound::Costs costs_;
  std::optional<std::uint64_t> shuffle_seed_;
  PagePool pool_;
  StatePool states_;
  CacheCopies copies_;                 // Of the step that is being scheduled.
  std::vector<Page> being_published_;  // Likewise. They are not full.
  std::list<Sequence> running_;
  std::list<Sequence> waiting_;                                         // Each is younger than all that run.
  std::unordered_map<RequestId, std::list<Sequence>::iterator> by_id_;  // In either list.
  std::int64_t preemptions_ = 0;
};

}  // namespace samebits
