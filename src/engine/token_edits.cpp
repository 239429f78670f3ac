#include "engine/token_edits.hpp"

#include <algorithm>
#include <map>

namespace samebits {

TokenEdits::TokenEdits(const Sampling& sampling, std::span<const Token> prompt)
    : penalizes_(sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
                 sampling.frequency_penalty != 0) {
  std::map<Token, TokenEdit> edits;
  if (sampling.repetition_penalty != 1) {
    for (const Token token : prompt) edits.try_emplace(token, TokenEdit{token, 0});
  }
  for (const auto& [token, bias] : sampling.logit_bias)
    edits.try_emplace(token, TokenEdit{token}).first->second.bias = bias;
  for (const auto& [token, edit] : edits) list_.push_back(edit);
}

void TokenEdits::count(Token token) {
  if (!penalizes_) return;
  auto edit = std::ranges::lower_bound(list_, token, {}, &TokenEdit::token);
  if (edit == list_.end() || edit->token != token) edit = list_.insert(edit, {token});
  edit->count = std::max(edit->count, 0) + 1;
}

}  // namespace samebits
