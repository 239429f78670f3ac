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

namespace samebits {

// A sequence's part in a step.
struct Turn {
  Sequence* sequence;
  std::int64_t count;       // Of its known tokens.
  std::int64_t draft_room;  // How many drafts may follow them.
  std::vector<Token> drafts;
};

struct CacheRoom {
  std::int64_t pages = 0;
  std::int64_t states = 0;  // A running sequence holds one.

  friend bool operator==(const CacheRoom&, const CacheRoom&) = default;
};

class Scheduler {
 public:
  // `capacity` bounds a step's pieces and outputs.
  Scheduler(const EngineOptions& options, const PassShape& capacity);

  [[nodiscard]] bool empty() const { return running_.empty() && waiting_.empty(); }
  [[nodiscard]] std::size_t size() const { return by_id_.size(); }
  [[nodiscard]] CacheRoom room() const {
    return {pool_.size(), std::ssize(running_) + std::ssize(free_states_)};
  }
  [[nodiscard]] std::int64_t preemptions() const { return preemptions_; }

  struct Demand {
    std::int64_t largest = 0;    // The pages that any one sequence can come to need.
    std::int64_t together = 0;   // And those that the first few can, which would run together.
    std::int64_t sequences = 0;  // How many those are.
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

  // Not empty unless the scheduler is. Those that decode come first. Others may reuse the pages that these
  // turns fill, even in the same step, so a step that fails to run calls for restart().
  std::vector<Turn> next_step(std::int64_t most_rows);

 private:
  struct Budget {
    std::int64_t rows;
    std::int64_t outputs;
  };

  [[nodiscard]] std::int64_t pages_for(std::int64_t positions) const;
  const PagePool::Key& key_of(Sequence& sequence, std::int64_t page) const;
  void extend(Sequence& sequence, std::int64_t positions);
  void evict(Sequence& sequence);
  void preempt_youngest();
  // Whether it still runs.
  bool make_room(Sequence& sequence);
  bool admit_next();
  // Leaves a row for each of the `later` sequences, if it can.
  Turn take_turn(Sequence& sequence, std::int64_t later, Budget& budget);

  PassShape capacity_;
  std::int64_t page_size_;
  std::int64_t draft_tokens_;
  bool reuse_prefixes_;
  std::optional<std::uint64_t> shuffle_seed_;
  PagePool pool_;
  std::vector<std::int32_t> free_states_;
  std::list<Sequence> running_;
  std::list<Sequence> waiting_;                                         // Each is younger than all that run.
  std::unordered_map<RequestId, std::list<Sequence>::iterator> by_id_;  // In either list.
  std::int64_t preemptions_ = 0;
};

}  // namespace samebits
