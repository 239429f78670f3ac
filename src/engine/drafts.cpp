#include "engine/drafts.hpp"

#include <algorithm>

namespace samebits {
namespace {

constexpr std::int64_t kShortestMatch = 2;
constexpr std::int64_t kLongestMatch = 8;

// Of the turn's known tokens and drafts, those that the draft model has yet to see.
Piece unseen_piece(const Turn& turn, const ModelSizes& sizes) {
  const Residence& residence = turn.sequence->residence;
  Piece piece = turn.sequence->unseen(residence.drafter, residence.model.cached + turn.count, turn.drafts);
  // Relatives pad their vocabularies differently.
  const auto is_unknown = [&](Token token) { return token >= sizes.vocabulary; };
  std::ranges::replace_if(piece.tokens, is_unknown, 0);
  std::ranges::replace_if(piece.before, is_unknown, 0);
  if (piece.end() > sizes.context_limit) {
    piece.tokens.resize(sizes.context_limit - piece.position);
    piece.settled_after = std::min(piece.settled_after, piece.end());
  } else if (turn.count == 1) {
    piece.outputs = {-1};
  }
  return piece;
}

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

void draft_with_model(PassRunner& runner, std::span<Turn> turns, std::int64_t vocabulary) {
  const ModelSizes& sizes = runner.decoder().sizes();
  std::vector<Turn*> active;
  for (Turn& turn : turns) active.push_back(&turn);
  while (true) {
    Pass pass;
    std::vector<Turn*> drawing;
    for (Turn* turn : active) {
      if (turn->sequence->residence.drafter.cached >= sizes.context_limit) continue;
      Piece piece = unseen_piece(*turn, sizes);
      turn->sequence->residence.drafter = {piece.end(), piece.settled_after};
      if (!piece.outputs.empty()) drawing.push_back(turn);
      pass.pieces.push_back(std::move(piece));
    }
    if (pass.pieces.empty()) return;
    const Token* drawn = runner.wait(runner.launch(pass)).ids.as<Token>();
    active.clear();
    for (Turn* turn : drawing) {
      const Token token = *drawn++;
      if (turn->draft_room == 0 || token >= vocabulary) continue;
      turn->drafts.push_back(token);
      if (std::ssize(turn->drafts) < turn->draft_room) active.push_back(turn);
    }
  }
}

}  // namespace samebits
