#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "samebits/engine.hpp"

namespace samebits {

// See AdjustLogits.
struct TokenEdit {
  Token token;
  std::int32_t count = -1;
  float bias = 0;
};

// The tokens whose logits a request's biases and penalties change.
class TokenEdits {
 public:
  TokenEdits(const Sampling& sampling, std::span<const Token> prompt);

  // Whether there are or will be any.
  [[nodiscard]] bool apply() const { return penalizes_ || !list_.empty(); }
  // Whether they change with each token.
  [[nodiscard]] bool penalize() const { return penalizes_; }
  // For a token of the completion.
  void count(Token token);
  [[nodiscard]] const std::vector<TokenEdit>& list() const { return list_; }

 private:
  bool penalizes_;
  std::vector<TokenEdit> list_;  // By ascending token.
};

}  // namespace samebits
