// Guesses of the next tokens. A step checks them against its own draws, so they change its speed alone.
#pragma once

#include <span>
#include <vector>

#include "engine/pass_runner.hpp"
#include "engine/scheduler.hpp"

namespace samebits {

// What followed the longest earlier match of the last 2 to 8 tokens, the latest on a tie; or nothing.
std::vector<Token> look_up_drafts(std::span<const Token> tokens, std::int64_t count);

// Brings the draft model up to date with every turn, in the same pages of a cache of its own, and has it fill
// their room for drafts. It draws with the request's own noise, so that close models agree on sampled tokens
// too.
void draft_with_model(PassRunner& runner, std::span<Turn> turns, std::int64_t vocabulary);

}  // namespace samebits
