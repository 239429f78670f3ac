#include <algorithm>

#include "core/refuse.hpp"
#include "engine/sha256.hpp"
#include "samebits/engine.hpp"

namespace samebits {

Completion Completion::cut(std::int64_t count) const {
  if (count < 0 || count > std::ssize(tokens))
    refuse("a completion of {} tokens cannot be cut to {}", tokens.size(), count);
  Completion kept = *this;
  kept.finish = Finish::stop_string;
  // Some lists are empty, or end with the forced tokens.
  const auto shorten = [count](auto&... lists) { (lists.resize(std::min(count, std::ssize(lists))), ...); };
  shorten(kept.tokens, kept.logprobs, kept.sampled_logprobs, kept.top_logprobs, kept.choices,
          kept.running_hashes);
  if (!logits_sha256.empty()) kept.logits_sha256 = count == 0 ? Sha256().digest() : running_hashes[count - 1];

  kept.positions = std::min(positions, prompt_tokens - 1 + count);
  const auto cover = [&](auto&... lists) {
    (lists.resize(std::ssize(lists) / positions * kept.positions), ...);
  };
  if (positions > 0) cover(kept.experts, kept.blocks, kept.layer_hashes);
  return kept;
}

}  // namespace samebits
