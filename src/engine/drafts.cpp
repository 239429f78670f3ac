#include "engine/drafts.hpp"

#include <algorithm>

namespace samebits {
namespace {

constexpr std::int64_t kShortestMatch = 2;
constexpr std::int64_t kLongestMatch = 8;

// Of the turn's known tokens and drafts, those that the draft model has yet to see.
Piece unseen_piece(const Turn& turn, const DecoderConfig& config) {
  const Sequence& sequence = *turn.sequence;
  const Residence& residence = sequence.residence;
  const std::int64_t known = residence.cached + turn.count;
  const std::int64_t end = known + std::ssize(turn.drafts);
  Piece piece{
      .position = residence.draft_cached, .pages = residence.pages, .sampling = sequence.request().sampling};
  while (piece.end() < std::min(end, config.rope.positions)) {
    const Token token =
        piece.end() < known ? sequence.tokens()[piece.end()] : turn.drafts[piece.end() - known];
    piece.tokens.push_back(token < config.vocabulary ? token
                                                     : 0);  // Relatives pad their vocabularies differently.
  }
  if (turn.count == 1 && piece.end() == end) piece.outputs = {-1};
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
  std::vector<Turn*> active;
  for (Turn& turn : turns) active.push_back(&turn);
  while (true) {
    Pass pass;
    std::vector<Turn*> drawing;
    for (Turn* turn : active) {
      Piece piece = unseen_piece(*turn, runner.decoder().config());
      if (piece.tokens.empty()) continue;
      turn->sequence->residence.draft_cached = piece.end();
      if (!piece.outputs.empty()) drawing.push_back(turn);
      pass.pieces.push_back(std::move(piece));
    }
    if (pass.pieces.empty()) return;
    runner.launch(pass);
    const Token* drawn = runner.wait().ids.as<Token>();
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
