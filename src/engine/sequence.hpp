#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "engine/draft_count.hpp"
#include "engine/extra_draws.hpp"
#include "engine/pass.hpp"
#include "engine/sha256.hpp"
#include "engine/token_edits.hpp"
#include "runtime/ranks.hpp"
#include "samebits/engine.hpp"

namespace samebits {

// How much of a sequence one model's cache holds.
struct Reach {
  std::int64_t cached = 0;  // Positions that need not be computed again.
  std::int64_t settled =
      0;  // Those that the recurrent state has taken in. It replays the others from its log.
};

// What a step in flight is sure to add to a sequence, so that the next one can be scheduled.
struct Anticipation {
  std::int64_t outputs = 0;
  std::int64_t drawn_by = -1;  // The pass's output that adds a token, if one does.
};

// The row of a step's pass that drew a sequence's last token.
struct LastRow {
  std::int64_t step = -2;  // None.
  std::int64_t row = 0;
};

// Where a sequence lies in the cache. All of it can be given up and made again.
struct Residence {
  std::vector<Page> pages;
  std::int32_t state = -1;
  Reach model;
  Reach drafter;
  Anticipation anticipated;
  LastRow last_row;
  std::int64_t published = 0;          // Pages that were offered for reuse.
  std::vector<std::int64_t> saves;     // The lengths at which to save its recurrent state, ascending.
  std::optional<std::int64_t> saving;  // Its latest turn's. That leaves the rows past it as drafts.
};

// A request and what it has produced so far.
class Sequence {
 public:
  using Clock = std::chrono::steady_clock;

  // For a checked request.
  Sequence(RequestId id, Request request, std::int64_t context_limit);

  // The most positions that it can come to need: its last token is chosen, but never fed back.
  static std::int64_t longest(const Request& request, std::int64_t context_limit);

  [[nodiscard]] RequestId id() const { return id_; }
  [[nodiscard]] const Request& request() const { return request_; }
  // The prompt, the forced tokens and those generated.
  [[nodiscard]] const std::vector<Token>& tokens() const { return tokens_; }
  [[nodiscard]] std::int64_t longest() const { return longest_; }
  // How many tokens the model must see. The last may be an anticipated one, which tokens() lacks.
  [[nodiscard]] std::int64_t known() const {
    return std::min(std::ssize(tokens_) + (awaits_token() ? 1 : 0), longest_);
  }
  // The position whose logits are needed next: for the completion, or first to score the prompt.
  [[nodiscard]] std::int64_t next_output() const {
    return (request_.score_prompt ? std::ssize(completion_.prompt_logprobs) : prompt_length_ - 1) +
           std::ssize(completion_.tokens) + residence.anticipated.outputs;
  }
  [[nodiscard]] std::int64_t prompt_length() const { return prompt_length_; }
  // Its next step takes one known token, which it drew.
  [[nodiscard]] bool is_decoding() const {
    const bool has_drawn = awaits_token() || completion_.tokens.size() > request_.forced.size();
    return has_drawn && known() == residence.model.cached + 1;
  }
  [[nodiscard]] Clock::time_point submitted() const { return submitted_; }
  [[nodiscard]] Clock::time_point first_token() const { return first_token_; }
  // How many positions it could take from another request.
  [[nodiscard]] std::int64_t reusable() const {
    return request_.record_experts || request_.record_blocks ? recorded_ : next_output();
  }
  [[nodiscard]] bool has_ended() const { return finish_.has_value(); }
  [[nodiscard]] bool wants_logits(const Piece& piece) const {
    return (request_.hash_logits || request_.on_logits) && piece.end() >= prompt_length_;
  }

  // A mask is needed only once the logits exist, so a step may take a row whose mask is still to come. If it
  // has not come by then, that row is taken back like a wrong draft, and waits for it.
  void collect_masks(const Ranks& ranks);
  // How far its next piece may reach.
  [[nodiscard]] std::int64_t ready() const { return std::min(known(), unmasked() + (is_late_ ? 0 : 1)); }
  [[nodiscard]] bool lacks_mask(const Piece& piece) const { return piece.end() > unmasked(); }

  // Of its first `known` tokens and then the drafts, what lies beyond `reach`. It has no outputs.
  [[nodiscard]] Piece unseen(const Reach& reach, std::int64_t known, const std::vector<Token>& drafts) const;
  // The model's next `count` known tokens, then the drafts.
  [[nodiscard]] Piece piece(std::int64_t count, const std::vector<Token>& drafts) const;
  // How many of that piece's outputs score the prompt. They are its first.
  [[nodiscard]] std::int64_t outputs_for_prompt(const Piece& piece) const {
    return std::max<std::int64_t>(prompt_length_ - 1 - (piece.end() - std::ssize(piece.outputs)), 0);
  }
  // What that piece's outputs need beyond the plain draw. `first_output` is their place in the pass.
  void add_extras(const Piece& piece, std::int64_t first_output, std::vector<ExtraDraw>& extras) const;
  // Whether its next piece can be made without what that one gives, if that has no drafts.
  [[nodiscard]] bool can_anticipate(const Piece& piece) const {
    return piece.outputs.empty() || (!request_.masks && !edits_.penalize());
  }
  // Until accept(), it then stands as if that piece had run and had not stopped it.
  void anticipate(const Piece& piece, std::int64_t first_output);
  // Takes what that piece gave, for as long as its drafts were right. Returns the count of new tokens.
  std::int64_t accept(const Piece& piece, const PassResults& results, std::int64_t layers);
  // The rows of those tokens. Apart from accept(), so that it can overlap the next pass.
  struct Logits {
    Sequence* sequence;
    TensorView rows;
  };
  static void hash(std::span<const Logits> all);
  void note_reuse(std::int64_t positions);
  // For the last `count` tokens. If it has ended, this takes its completion.
  Progress take_progress(std::int64_t count);
  // Cancels it, if it has not ended.
  Completion take_completion();

  Residence residence;
  Acceptance acceptance;
  std::int64_t wanted_drafts = 0;        // For its next step.
  std::vector<PagePool::Key> page_keys;  // Of the full pages, as far as they were needed.

 private:
  [[nodiscard]] bool awaits_token() const { return residence.anticipated.drawn_by >= 0; }
  // The first position whose logits lack their mask.
  [[nodiscard]] std::int64_t unmasked() const;
  // Each takes the draw at next_output().
  void append_to_prompt(const PassResults& draw);
  void append(const PassResults& draw);
  void record(const Piece& piece, const PassResults& results, std::int64_t layers);

  RequestId id_;
  Request request_;
  std::vector<Token> tokens_;
  std::int64_t prompt_length_;
  std::int64_t longest_;
  std::int64_t recorded_ = 0;  // Positions that have been computed once.
  Completion completion_;
  std::optional<Finish> finish_;
  Sha256 hash_;
  TokenEdits edits_;                    // For its next token.
  std::deque<TokenMasks::Mask> masks_;  // For its next token and those after it.
  bool is_late_ = false;                // A step was wasted on the row that lacks its mask.
  Clock::time_point submitted_ = Clock::now();
  Clock::time_point first_token_;
};

}  // namespace samebits
