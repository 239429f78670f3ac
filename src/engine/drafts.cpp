#include "engine/drafts.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "core/portable.hpp"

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

// Whole eighths of the vocabulary, which hold all but one in 32 of the latest tokens.
std::int64_t likely_vocabulary(std::span<const Token> tokens, std::int64_t vocabulary) {
  constexpr std::int64_t kLatest = 128;
  constexpr std::int64_t kPassedOver = kLatest / 32;
  if (std::ssize(tokens) < kLatest) return vocabulary;
  std::array<Token, kPassedOver + 1> highest{};
  std::ranges::partial_sort_copy(tokens.last(kLatest), highest, std::greater());
  return std::min(vocabulary,
                  round_up(std::int64_t{highest.back()} + 1, round_up(ceil_div(vocabulary, 8), 128)));
}

}  // namespace samebits
