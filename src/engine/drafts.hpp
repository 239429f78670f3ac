// Guesses of the next tokens. A step checks them against its own draws, so they change its speed alone.
#pragma once

#include <span>
#include <vector>

#include "samebits/model.hpp"

namespace samebits {

// What followed the longest earlier match of the last 2 to 8 tokens, the latest on a tie; or nothing.
std::vector<Token> look_up_drafts(std::span<const Token> tokens, std::int64_t count);

// How many of the first ids a drafter need choose among, for a request with these tokens. Tokenizers give
// frequent tokens low ids, and the output matrix is most of a guess's time.
std::int64_t likely_vocabulary(std::span<const Token> tokens, std::int64_t vocabulary);

}  // namespace samebits
