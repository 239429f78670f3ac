// Guesses of the next tokens. A step checks them against its own draws, so they change its speed alone.
#pragma once

#include <span>
#include <vector>

#include "layers/vocabulary_parts.hpp"
#include "samebits/model.hpp"

namespace samebits {

// What followed the longest earlier match of the last 2 to 8 tokens, the latest on a tie; or nothing.
std::vector<Token> look_up_drafts(std::span<const Token> tokens, std::int64_t count);

// The ids that a drafter need choose among, for a request with these tokens. Tokenizers keep a language's
// frequent tokens together, and the output matrix is most of a guess's time.
VocabularyParts likely_vocabulary(std::span<const Token> tokens, std::int64_t vocabulary);

}  // namespace samebits
