#include "engine/drafter.hpp"

#include <algorithm>
#include <utility>

#include "engine/drafts.hpp"
#include "samebits/embedding.hpp"

namespace samebits {

Drafter::Drafter(const Decoder& decoder, Kind kind, const LayerRunner::Settings& settings,
                 std::int64_t most_guesses, Stream stream)
    : decoder_(decoder),
      kind_(kind),
      stream_(stream),
      layers_(decoder, layout_of(decoder, kind), settings, stream),
      storage_(decoder.device()),
      guesses_(storage_.packed(DType::i32, {most_guesses, settings.capacity.outputs})),
      unused_logprobs_(storage_.packed(DType::f32, {settings.capacity.outputs, 2})),
      guesses_on_host_(decoder.device()),
      has_guessed_(decoder.device()) {
  while (std::ssize(uploads_) < most_guesses + 2)
    uploads_.push_back({LayerRunner::Staging(decoder.device()), Event(decoder.device())});
}

void Drafter::add_to(EngineStats& stats) const {
  layers_.add_to(stats);
  stats.working_bytes += storage_.bytes();
}

const Token* Drafter::place_of(std::size_t round, std::size_t output) const {
  return guesses_.as<Token>() + round * guesses_.shape[1] + output;
}

LayerRunner::Uploaded Drafter::upload(const Pass& pass, const TokenFeed& feed, bool may_be_graphed) {
  Upload& own = uploads_[uploaded_++ % uploads_.size()];
  own.has_run.wait();
  LayerRunner::Uploaded uploaded = layers_.upload(pass, feed, may_be_graphed, own.staging);
  own.has_run.record(stream_);
  return uploaded;
}

// Of the turn's known tokens and drafts, those that the draft model has yet to see.
std::optional<Piece> Drafter::piece_of_model(const Turn& turn) const {
  const ModelSizes& sizes = decoder_.sizes();
  Residence& residence = turn.sequence->residence;
  if (residence.drafter.cached >= sizes.context_limit) return std::nullopt;
  Piece piece = turn.sequence->unseen(residence.drafter, residence.model.cached + turn.count, turn.drafts);
  // Relatives pad their vocabularies differently.
  const auto is_unknown = [&](Token token) { return token >= sizes.vocabulary; };
  std::ranges::replace_if(piece.tokens, is_unknown, 0);
  std::ranges::replace_if(piece.before, is_unknown, 0);
  if (piece.end() > sizes.context_limit) {
    piece.tokens.resize(sizes.context_limit - piece.position);
    piece.settled_after = std::min(piece.settled_after, piece.end());
  } else if (turn.draft_room > 0) {
    piece.outputs = {-1};
  }
  residence.drafter = {piece.end(), piece.settled_after};
  return piece;
}

// A head's row lies one position before its token. That of the first guess has run already.
std::optional<Piece> Drafter::piece_of_head(const Turn& turn, std::int64_t last_row) const {
  const Residence& residence = turn.sequence->residence;
  if (turn.draft_room == 0 || residence.last_row.step != followed_step_) return std::nullopt;
  return Piece{.tokens = {0},
               .position = residence.model.cached - 1 + std::ssize(turn.drafts),
               .pages = residence.pages,
               .outputs = {-1},
               .sampling = &turn.sequence->request().sampling,
               .state = residence.state,
               .continues = turn.drafts.size() < 2 ? residence.last_row.row : last_row};
}

void Drafter::guess(std::span<Turn> turns) {
  rounds_.clear();
  std::vector<Guess> last(turns.size());
  for (std::size_t turn = 0; turn < turns.size(); ++turn) last[turn].turn = turn;
  vocabulary_.wanted.reset();
  for (const Turn& turn : turns) {
    if (turn.draft_room > 0)
      vocabulary_.wanted |= likely_vocabulary(turn.sequence->tokens(), decoder_.sizes().vocabulary).wanted;
  }

  while (true) {
    Pass pass{.draws_ahead = kind_ == Kind::head ? 2 : 1};
    TokenFeed feed;
    std::vector<Guess> round;
    std::int64_t row = 0;
    for (std::size_t output = 0; output < last.size(); ++output) {
      const Turn& turn = turns[last[output].turn];
      if (!rounds_.empty() && std::ssize(turn.drafts) == turn.draft_room) continue;
      std::optional<Piece> piece =
          kind_ == Kind::head ? piece_of_head(turn, last[output].row) : piece_of_model(turn);
      if (!piece) continue;
      if (!rounds_.empty()) feed.add(place_of(rounds_.size() - 1, output), row);
      if (!piece->outputs.empty()) round.push_back({last[output].turn, row});
      row += std::ssize(piece->tokens);
      pass.pieces.push_back(std::move(*piece));
    }
    if (!pass.pieces.empty()) run_round(pass, feed);
    if (round.empty()) break;

    for (const Guess& guess : round) turns[guess.turn].drafts.push_back(0);
    last = rounds_.emplace_back(std::move(round));
    if (layers_.looks_tokens_up()) {
      download_guesses();
      await_guesses(turns);
    }
  }
  download_guesses();
}

void Drafter::run_round(const Pass& pass, const TokenFeed& feed) {
  const LayerRunner::Uploaded uploaded = upload(pass, feed, true);
  const Activations& activations = layers_.activations();
  const PassShape& shape = uploaded.shape;
  const bool is_followed = kind_ == Kind::head && rounds_.empty();
  if (kind_ == Kind::model) {
    layers_.run(uploaded, [this](Forward& forward) { decoder_.forward(forward); });
  } else if (!is_followed) {
    layers_.execute()(Embedding{.ids = uploaded.arrays.continued_rows,
                                .table = activations.last_state(decoder_.draft_layout()),
                                .out = activations.buffer(kHeadState).slice(0, 0, shape.rows)});
    layers_.run(uploaded, [this](Forward& forward) { decoder_.forward_draft_head(forward, false); });
  }
  if (uploaded.used.outputs == 0) return;

  TensorView hidden = activations.normed().slice(0, 0, shape.rows);
  if (is_followed || shape.gathers)
    hidden = layers_.gather(activations.normed(),
                            is_followed ? uploaded.arrays.continued_rows : uploaded.arrays.output_rows);
  Sample sample = uploaded.arrays.sample;
  sample.ids = TensorView::packed(place_of(rounds_.size(), 0), DType::i32, {shape.outputs}, guesses_.device);
  sample.logprobs = unused_logprobs_.slice(0, 0, shape.outputs);
  layers_.draw(uploaded, hidden, sample, vocabulary_);
}

void Drafter::download_guesses() {
  if (rounds_.empty()) return;
  const std::int64_t rounds = std::ssize(rounds_);
  queue_copy(guesses_.slice(0, 0, rounds),
             guesses_on_host_.view(DType::i32, guesses_.shape).slice(0, 0, rounds), stream_);
  has_guessed_.record(stream_);
}

void Drafter::await_guesses(std::span<Turn> turns) {
  if (rounds_.empty()) return;
  has_guessed_.wait();
  const Token* tokens = guesses_on_host_.view(DType::i32, guesses_.shape).as<Token>();
  for (std::size_t round = 0; round < rounds_.size(); ++round, tokens += guesses_.shape[1]) {
    for (std::size_t output = 0; output < rounds_[round].size(); ++output)
      turns[rounds_[round][output].turn].drafts[round] = tokens[output];
  }
}

// A turn with drafts has one known token before them.
TokenFeed Drafter::feed(const Pass& pass) const {
  std::vector<std::int64_t> first_rows{0};
  for (const Piece& piece : pass.pieces) first_rows.push_back(first_rows.back() + std::ssize(piece.tokens));
  TokenFeed feed;
  for (std::size_t round = 0; round < rounds_.size(); ++round) {
    for (std::size_t output = 0; output < rounds_[round].size(); ++output)
      feed.add(place_of(round, output),
               first_rows[rounds_[round][output].turn] + 1 + static_cast<std::int64_t>(round));
  }
  return feed;
}

void Drafter::follow(std::int64_t step, std::span<const Turn> turns, Pass pass, const TensorView& states,
                     const std::function<const Token*(std::int64_t output)>& drawn, bool will_guess) {
  TokenFeed feed;
  std::int64_t row = 0;
  std::int64_t outputs = 0;
  for (std::size_t i = 0; i < turns.size(); ++i) {
    Piece& piece = pass.pieces[i];
    const std::vector<Token>& known = turns[i].sequence->tokens();
    outputs += std::ssize(std::exchange(piece.outputs, {}));
    for (std::int64_t position = piece.position; position < piece.end(); ++position, ++row) {
      if (position + 1 < std::ssize(known)) {
        piece.tokens[position - piece.position] = known[position + 1];
      } else {
        feed.add(drawn(outputs - (piece.end() - position)), row);
      }
    }
  }

  pass.wants_blocks = false;
  const LayerRunner::Uploaded uploaded = upload(pass, feed, will_guess);
  queue_copy(states.slice(0, 0, row), layers_.activations().buffer(kHeadState).slice(0, 0, row), stream_);
  layers_.run(uploaded, [&](Forward& forward) { decoder_.forward_draft_head(forward, !will_guess); });
  followed_step_ = will_guess ? step : -1;
}

}  // namespace samebits
