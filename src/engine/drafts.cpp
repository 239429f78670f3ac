#include "engine/drafts.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace samebits {
namespace {

constexpr std::int64_t kShortestMatch = 2;
constexpr std::int64_t kLongestMatch = 8;

}  // namespace

std::vector<Token> look_up_drafts(std::span<const Token> tokens, std::int64_t count) {
  const std::int64_t size = std::ssize(tokens);
  std::int64_t best_length = kShortestMatch - 1;
  std::int64_t best_end = 0;
  for (std::int64_t end = size - 1; end > best_length && best_length < kLongestMatch && count > 0; --end) {
    std::int64_t length = 0;
    while (length < std::min(end, kLongestMatch) && tokens[end - 1 - length] == tokens[size - 1 - length])
      ++length;
    if (length <= best_length) continue;
    best_length = length;
    best_end = end;
  }
  std::vector<Token> drafts;
  // A match that runs into the end goes on repeating.
  for (std::int64_t i = 0; i < count && best_end > 0; ++i)
    drafts.push_back(tokens[best_end + i % (size - best_end)]);
  return drafts;
}

// The fewest that hold all but one in 32 of the latest tokens.
VocabularyParts likely_vocabulary(std::span<const Token> tokens, std::int64_t vocabulary) {
  constexpr std::int64_t kLatest = 128;
  VocabularyParts parts;
  if (std::ssize(tokens) < kLatest) return parts;
  std::array<std::pair<std::int64_t, std::size_t>, VocabularyParts::kCount> counts;
  for (std::size_t part = 0; part < counts.size(); ++part) counts[part] = {0, part};
  for (const Token token : tokens.last(kLatest))
    ++counts[std::min<std::int64_t>(token, vocabulary - 1) / VocabularyParts::size(vocabulary)].first;
  std::ranges::sort(counts);
  std::int64_t spare = kLatest / 32;
  for (const auto& [count, part] : counts) parts.wanted[part] = (spare -= count) < 0;
  return parts;
}

}  // namespace samebits
