#pragma once

#include <span>
#include <vector>

#include "core/event.hpp"
#include "engine/layer_runner.hpp"
#include "engine/scheduler.hpp"

namespace samebits {

// Guesses with a draft model or a draft head, on the engine's stream and in the same pages of a cache of its
// own. Each guess reaches the next pass on the device. It draws with the request's own noise, so that a close
// drafter agrees on sampled tokens too.
//
//   a model   | catch up, guess 1 | guess 2 | guess 3 | the step's pass |
//   a head    |           guess 1 | guess 2 | guess 3 | the step's pass | follow |
//
// A head follows with all of the pass's rows, each with its drawn token. So whichever row turns out to be the
// last right one, the head's state for the first guess is there.
class Drafter {
 public:
  enum class Kind : std::uint8_t { model, head };

  static const Layout& layout_of(const Decoder& decoder, Kind kind) {
    return kind == Kind::head ? decoder.draft_layout() : decoder.layout();
  }

  Drafter(const Decoder& decoder, Kind kind, const LayerRunner::Settings& settings, std::int64_t most_guesses,
          Stream stream);

  [[nodiscard]] LayerRunner& layers() { return layers_; }
  void add_to(EngineStats& stats) const;

  // Queues the guesses that the turns have room for. Until await_guesses(), their drafts are stand-ins.
  void guess(std::span<Turn> turns);
  // For a pass with a piece for each of those turns.
  [[nodiscard]] TokenFeed feed(const Pass& pass) const;
  void await_guesses(std::span<Turn> turns);

  // For a head, after the pass of step number `step`. `drawn` finds the token of an output on the device.
  // Unless the next step `will_guess`, it only fills its cache.
  void follow(std::int64_t step, std::span<const Turn> turns, Pass pass, const TensorView& states,
              const std::function<const Token*(std::int64_t output)>& drawn, bool will_guess);

 private:
  struct Upload {
    LayerRunner::Staging staging;
    Event has_run;
  };

  // One of a round's pieces.
  struct Guess {
    std::size_t turn;
    std::int64_t row;
  };

  // Nothing, if the turn has no part in this round. `last_row` is its row in the pass before.
  [[nodiscard]] std::optional<Piece> piece_of_model(const Turn& turn) const;
  [[nodiscard]] std::optional<Piece> piece_of_head(const Turn& turn, std::int64_t last_row) const;
  LayerRunner::Uploaded upload(const Pass& pass, const TokenFeed& feed, bool may_be_graphed);
  void download_guesses();
  void run_round(const Pass& pass, const TokenFeed& feed);
  [[nodiscard]] const Token* place_of(std::size_t round, std::size_t output) const;

  const Decoder& decoder_;
  Kind kind_;
  Stream stream_;
  LayerRunner layers_;
  std::vector<Upload> uploads_;  // A ring.
  std::size_t uploaded_ = 0;
  Storage storage_;
  TensorView guesses_;  // [rounds, outputs] i32
  TensorView unused_logprobs_;
  HostBuffer guesses_on_host_;
  Event has_guessed_;
  std::vector<std::vector<Guess>> rounds_;  // Of this step, in the order of their outputs.
  VocabularyParts vocabulary_;              // That this step guesses among.
  std::int64_t followed_step_ = -1;         // The one whose states the head's activations hold.
};

}  // namespace samebits
