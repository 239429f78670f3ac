#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/pass.hpp"
#include "engine/sha256.hpp"
#include "samebits/engine.hpp"

namespace samebits {

// How much of a sequence one model's cache holds.
struct Reach {
  std::int64_t cached = 0;  // Positions that need not be computed again.
  std::int64_t settled =
      0;  // Those that the recurrent state has taken in. It replays the others from its log.
};

// Where a sequence lies in the cache. All of it can be given up and made again.
struct Residence {
  std::vector<Page> pages;
  std::int32_t state = -1;
  Reach model;
  Reach drafter;
  std::int64_t published = 0;  // Pages that were offered for reuse.
};

// A request and what it has produced so far.
class Sequence {
 public:
  // For a checked request.
  Sequence(RequestId id, Request request, std::int64_t context_limit);

  // The most positions that it can come to need: its last token is chosen, but never fed back.
  static std::int64_t longest(const Request& request, std::int64_t context_limit);

  [[nodiscard]] RequestId id() const { return id_; }
  [[nodiscard]] const Request& request() const { return request_; }
  // The prompt, the forced tokens and those generated.
  [[nodiscard]] const std::vector<Token>& tokens() const { return tokens_; }
  [[nodiscard]] std::int64_t longest() const { return longest_; }
  // How many of tokens() the model must see.
  [[nodiscard]] std::int64_t known() const { return std::min(std::ssize(tokens_), longest_); }
  // The position whose logits the completion's next token comes from.
  [[nodiscard]] std::int64_t next_output() const {
    return prompt_length_ - 1 + std::ssize(completion_.tokens);
  }
  // How many positions it could take from another request.
  [[nodiscard]] std::int64_t reusable() const {
    return request_.record_experts || request_.record_blocks ? recorded_ : next_output();
  }
  [[nodiscard]] bool has_ended() const { return finish_.has_value(); }
  [[nodiscard]] bool wants_logits() const { return request_.hash_logits || request_.on_logits; }

  // Of its first `known` tokens and then the drafts, what lies beyond `reach`. It has no outputs.
  [[nodiscard]] Piece unseen(const Reach& reach, std::int64_t known, const std::vector<Token>& drafts) const;
  // The model's next `count` known tokens, then the drafts.
  [[nodiscard]] Piece piece(std::int64_t count, const std::vector<Token>& drafts) const;
  // Takes what that piece gave, for as long as its drafts were right. Returns the new tokens.
  std::vector<Token> accept(const Piece& piece, const PassResults& results, std::int64_t layers);
  // The rows of those tokens. Apart from accept(), so that it can overlap the next pass.
  struct Logits {
    Sequence* sequence;
    TensorView rows;
  };
  static void hash(std::span<const Logits> all);
  void note_reuse(std::int64_t positions);
  // Cancels it, if it has not ended.
  Completion take_completion();

  Residence residence;
  std::vector<PagePool::Key> page_keys;  // Of the full pages, as far as they were needed.

 private:
  using Clock = std::chrono::steady_clock;

  void append(Token chosen, const float* logprobs);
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
  Clock::time_point submitted_ = Clock::now();
};

}  // namespace samebits
