#include "samebits/engine.hpp"

#include <algorithm>
#include <chrono>
#include <deque>
#include <exception>
#include <list>
#include <thread>
#include <utility>

#include "core/parallel.hpp"
#include "core/portable.hpp"
#include "core/refuse.hpp"
#include "engine/cache_size.hpp"
#include "engine/checks.hpp"
#include "engine/drafter.hpp"
#include "engine/drafts.hpp"
#include "engine/pass_runner.hpp"
#include "engine/scheduler.hpp"
#include "engine/step_size.hpp"
#include "runtime/row_cache.hpp"

namespace samebits {

// A call of step() finds one step in flight, or launches it. It queues the next behind that one if it can,
// and only then waits. So the hashing and the caller's own work have a whole step to hide behind:
//
//   the GPU    | step N                     | step N + 1                          | step N + 2
//   the host         | launch N + 1 | wait  | accept N | hash N | return | launch N + 2 | wait |
class Engine::State {
 public:
  State(std::shared_ptr<const LoadedModel> model, std::shared_ptr<const LoadedModel> draft_model,
        EngineOptions options)
      : model_(std::move(model)),
        decoder_(model_->decoder()),
        ranks_(decoder_.ranks()),
        draft_model_(std::move(draft_model)),
        options_(std::move(options)),
        step_size_(options_, decoder_.sizes(), work_, decoder_.device(), ranks_,
                   options_.trace_layers || model_->fault() != PlantedFault::none),
        capacity_(step_size_.capacity()),
        division_(choose_division()),
        cache_costs_(cache_costs(division_)),
        cache_size_(options_, capacity_.pieces, decoder_.sizes().context_limit, decoder_.device(), ranks_,
                    cache_costs_),
        scheduler_(options_, capacity_, ranks_, ranks_.of_first(step_costs()), cache_costs_.state_bytes > 0,
                   {ranks_.of_first(decoder_.layout().total_work()), ranks_.of_first(drafter_work())},
                   division_),
        runner_(*model_, runner_settings(capacity_), options_.trace_layers) {
    if (drafter_layout() != nullptr) {
      // After a step that accepted all of a sequence's drafts, a draft model is one token behind.
      const PassShape drafting{
          .rows = capacity_.rows + capacity_.pieces, .pieces = capacity_.pieces, .outputs = capacity_.pieces};
      drafter_.emplace(draft_model_ ? draft_model_->decoder() : decoder_,
                       draft_model_ ? Drafter::Kind::model : Drafter::Kind::head, runner_settings(drafting),
                       options_.draft_tokens, runner_.stream());
    }
    grow_cache();
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    runner_.drain_quietly();  // Before the drafter's memory goes.
    model_->lockstep().drop(id_);
  }

  void take_id(Lockstep::Id id) { id_ = id; }

  void check(const Request& request) const {
    model_->require_whole();
    check_request(request, decoder_.sizes());
    cache_size_.check_fits(Sequence::longest(request, decoder_.sizes().context_limit), scheduler_.room());
  }

  RequestId submit(Request request) {
    check(request);
    model_->lockstep().submit(id_, request);
    scheduler_.add({next_id_, std::move(request), decoder_.sizes().context_limit});
    demand_has_changed_ = true;
    return next_id_++;
  }

  std::optional<Completion> cancel(RequestId id) {
    std::optional<Completion> reached;
    if (const auto unreported = std::ranges::find(progress_, id, &Progress::id);
        unreported != progress_.end()) {
      reached = std::move(unreported->completion);
      progress_.erase(unreported);
    }
    const Sequence* sequence = scheduler_.find(id);
    if (sequence == nullptr) return reached;
    model_->lockstep().cancel(id_, id);
    std::list<Sequence> removed;
    remove(*sequence, removed);
    return removed.front().take_completion();
  }

  [[nodiscard]] bool idle() const { return scheduler_.empty() && progress_.empty(); }

  std::vector<Progress> step() {
    if (progress_.empty() && !scheduler_.empty()) {
      if (options_.poll) options_.poll();
      model_->require_whole();
      std::optional<Finished> finished;
      model_->lockstep().step(id_, [&] {
        if (weights_version_ != model_->weights_version()) restart();
        skip_if_deserted();
        if (in_flight_.empty()) launch(true);
        if (in_flight_.size() == 1) launch_early();
        if (!in_flight_.empty()) finished = finish();
      });
      if (finished) {
        report(finished->advances, runner_.logits(finished->ticket), finished->has_logits);
      } else if (ranks_.rank() == 0) {
        std::this_thread::sleep_for(std::chrono::microseconds(500));  // For a mask.
      }
    }
    return std::exchange(progress_, {});
  }

  [[nodiscard]] EngineStats stats() const {
    EngineStats stats{.steps = steps_, .early_steps = early_steps_, .most_streams = most_streams_};
    scheduler_.add_to(stats);
    stats.max_length = cache_size_.room_for(decoder_.sizes().context_limit, scheduler_.room());
    runner_.add_to(stats);
    if (drafter_) drafter_->add_to(stats);
    return stats;
  }

 private:
  // A piece's first row and first output in its pass.
  struct Place {
    std::int64_t row;
    std::int64_t output;
  };

  struct Step {
    std::vector<Turn> turns;  // One whose request has ended has no sequence.
    Pass pass;
    PassRunner::Ticket ticket = 0;
    std::int64_t number = 0;
    double seconds = 0;  // By the estimate for an H100.
    bool is_early = false;
    bool awaits_masks = false;  // It has yet to get its extra draws.

    // With each sequence that is left, its piece and its place.
    template <class Visit>
    void for_each(const Visit& visit) const {
      std::int64_t row = 0;
      std::int64_t output = 0;
      for (std::size_t i = 0; i < turns.size(); ++i) {
        const Piece& piece = pass.pieces[i];
        if (turns[i].sequence != nullptr) visit(*turns[i].sequence, piece, Place{row, output});
        row += std::ssize(piece.tokens);
        output += std::ssize(piece.outputs);
      }
    }
  };

  // A sequence that has new tokens, and the first of the outputs that they came from.
  struct Advance {
    Sequence* sequence;
    std::int64_t tokens;
    std::int64_t first_output;
  };

  struct Finished {
    PassRunner::Ticket ticket;
    bool has_logits;
    std::vector<Advance> advances;
    std::list<Sequence> ended;
  };

  LayerRunner::Settings runner_settings(const PassShape& capacity) {
    return {capacity,
            cache_shape(cache_size_.largest()),
            options_.graphs == true ? options_.draft_tokens + 1 : 0,
            decoder_.sizes().vocabulary,
            options_.numerics,
            [this] {
              if (options_.poll && polls_) options_.poll();
            }};
  }

  // Null without a draft model or a head.
  [[nodiscard]] const Layout* drafter_layout() const {
    if (draft_model_) return &draft_model_->decoder().layout();
    return options_.draft_head ? &decoder_.draft_layout() : nullptr;
  }

  [[nodiscard]] Work drafter_work() const {
    return drafter_layout() != nullptr ? drafter_layout()->total_work() : Work{};
  }

  [[nodiscard]] CacheShape cache_shape(const CacheRoom& room) const { return cache_shape(room, division_); }
  [[nodiscard]] CacheShape cache_shape(const CacheRoom& room, Division division) const {
    // A row whose mask is late is taken back like a draft, and so are the rows past a saved state.
    const std::int64_t least_drafts = options_.reuse_prefixes ? Scheduler::kMostRowsPastSave : 1;
    return {room.pages, options_.page_size, room.states,
            static_cast<int>(std::max(options_.draft_tokens, least_drafts)), division};
  }

  // Of the drafter too, and on rank 0, which has the largest shares.
  [[nodiscard]] CacheSize::Costs cache_costs(Division division) const {
    const auto bytes_for = [&](const CacheRoom& room) {
      std::size_t bytes = 0;
      for (const Layout* layout : {&decoder_.layout(), drafter_layout()}) {
        if (layout != nullptr) bytes += ModelCache::bytes_for(*layout, cache_shape(room, division));
      }
      return static_cast<std::int64_t>(bytes);
    };
    const std::int64_t ranks = ranks_.size();
    return ranks_.of_first(
        CacheSize::Costs{ceil_div(bytes_for({.pages = ranks}), ranks), bytes_for({.states = 1})});
  }

  [[nodiscard]] Division choose_division() const {
    if (ranks_.size() == 1) return Division::none;
    const std::int64_t budget = CacheSize::first_budget(decoder_.device(), ranks_);
    const CacheSize::Costs whole = cache_costs(Division::none);
    // An indexer's choice lies on all ranks anyway, and a saved state's last page is copied within a rank.
    const bool is_sparse = decoder_.layout().find(kChosenBlocks) != nullptr;
    const Division way = !is_sparse && whole.state_bytes == 0 && pages_fit_segments(options_.page_size)
                             ? Division::pages
                             : Division::rows;
    // Dense attention would borrow all rows in every step. Only cache_tokens can ask for that.
    const std::int64_t wanted = is_sparse || way == Division::pages ? decoder_.sizes().context_limit : 1;
    return CacheSize::should_divide(options_, wanted, budget, whole, cache_costs(way)) ? way : Division::none;
  }

  [[nodiscard]] StallBound::Costs step_costs() const {
    return {work_, cache_costs_.page_bytes / options_.page_size};
  }

  // A row that it has in flight still runs, but before whatever the next owner of its pages and state queues.
  void remove(const Sequence& sequence, std::list<Sequence>& out) {
    for (Step& step : in_flight_) {
      for (Turn& turn : step.turns) {
        if (turn.sequence == &sequence) turn.sequence = nullptr;
      }
    }
    scheduler_.remove(sequence, out);
    demand_has_changed_ = true;
  }

  // Drops the steps in flight and all that is cached.
  void restart() {
    in_flight_.clear();
    scheduler_.restart();
    weights_version_ = model_->weights_version();
    runner_.drain();
  }

  void grow_cache() {
    const CacheRoom room = cache_size_.wanted(scheduler_.demand(), scheduler_.room());
    if (room != scheduler_.room()) {
      runner_.layers().grow_cache(cache_shape(room));
      if (drafter_) drafter_->layers().grow_cache(cache_shape(room));
      scheduler_.grow(room);
    }
    demand_has_changed_ = false;
  }

  void copy_in_cache(const std::vector<CacheCopy>& copies) {
    runner_.layers().copy_in_cache(copies);
    if (drafter_) drafter_->layers().copy_in_cache(copies);
  }

  // A step whose requests have all ended has nothing to report.
  void skip_if_deserted() {
    if (in_flight_.empty() || std::ranges::any_of(in_flight_.front().turns, &Turn::sequence)) return;
    await_first();
    in_flight_.pop_front();
  }

  [[nodiscard]] double seconds_for(std::span<const Turn> turns) const {
    double seconds = work_.all_experts;
    for (const Turn& turn : turns) {
      const auto rows = static_cast<double>(turn.count + turn.draft_room);
      seconds +=
          rows * (work_.per_row +
                  work_.per_pair * (static_cast<double>(turn.sequence->residence.model.cached) + rows));
    }
    return seconds;
  }

  [[nodiscard]] double seconds_in_flight() const {
    double seconds = 0;
    for (const Step& step : in_flight_) seconds += step.seconds;
    return seconds;
  }

  PassResults await_first() {
    const Ranks::Deadline deadline(ranks_, seconds_in_flight());
    return runner_.wait(in_flight_.front().ticket);
  }

  void launch(bool polls) try {
    polls_ = polls && ranks_.size() == 1;  // Ranks cannot abandon a step together.
    if (const Ranks::Deadline deadline(ranks_, seconds_in_flight()); demand_has_changed_) grow_cache();
    Schedule schedule = scheduler_.next_step(step_size_.rows());
    const double seconds = seconds_for(schedule.turns);
    const Ranks::Deadline deadline(ranks_, seconds_in_flight() + seconds);
    copy_in_cache(schedule.copies.before);
    if (!schedule.turns.empty())
      in_flight_.emplace_back(launch_pass(std::move(schedule.turns))).seconds = seconds;
    copy_in_cache(schedule.copies.after);
  } catch (...) {
    restart();
    throw;
  }

  Step launch_pass(std::vector<Turn> turns) {
    if (drafter_) drafter_->guess(turns);
    if (drafter_ && runner_.layers().looks_tokens_up()) drafter_->await_guesses(turns);
    Step step{.turns = std::move(turns), .number = launched_++, .is_early = !in_flight_.empty()};
    Pass& pass = step.pass;
    for (Turn& turn : step.turns) {
      const Sequence& sequence = *turn.sequence;
      if (!drafter_) turn.drafts = look_up_drafts(sequence.tokens(), turn.draft_room);
      pass.pieces.push_back(sequence.piece(turn.count, turn.drafts));
      pass.wants_logits |= sequence.wants_logits(pass.pieces.back());
      pass.wants_experts |= sequence.request().record_experts;
      pass.wants_blocks |= sequence.request().record_blocks;
    }

    step.ticket = runner_.launch(pass, drafter_ ? drafter_->feed(pass) : TokenFeed{});
    if (drafter_) {  // The GPU has the pass to work on meanwhile.
      drafter_->await_guesses(step.turns);
      for (std::size_t i = 0; i < step.turns.size(); ++i)
        std::ranges::copy_backward(step.turns[i].drafts, pass.pieces[i].tokens.end());
    }
    step.awaits_masks = !collect_masks(step);
    if (!step.awaits_masks) launch_extras(step);
    if (drafter_ && options_.draft_head) follow(*drafter_, step);

    const std::size_t bytes =
        runner_.layers().bytes_for_rows() + (drafter_ ? drafter_->layers().bytes_for_rows() : 0);
    step_size_.note_step(pass.rows(), bytes, scheduler_.size() == 1);
    return step;
  }

  // A step with a prompt is bound by arithmetic, so the whole head is not worth running on its rows.
  void follow(Drafter& head, const Step& step) {
    const bool decodes = std::ranges::all_of(step.turns, [](const Turn& turn) { return turn.count == 1; });
    head.follow(
        step.number, step.turns, step.pass,
        runner_.layers().activations().last_state(decoder_.draft_layout()),
        [this](std::int64_t output) { return runner_.drawn(output); }, decodes && scheduler_.plan_drafts());
  }

  // Whether it now has all of its own.
  [[nodiscard]] bool collect_masks(const Step& step) const {
    bool has_all = true;
    step.for_each([&](Sequence& sequence, const Piece& piece, Place) {
      sequence.collect_masks(ranks_);
      has_all &= !sequence.lacks_mask(piece);
    });
    return has_all;
  }

  void launch_extras(const Step& step) {
    std::vector<ExtraDraw> extras;
    step.for_each([&](const Sequence& sequence, const Piece& piece, Place place) {
      sequence.add_extras(piece, place.output, extras);
    });
    runner_.add_extras(extras);
  }

  // Whether the step after it can be made without its results.
  [[nodiscard]] bool can_anticipate(const Step& step) {
    bool can = options_.graphs == true && !draft_model_ && !runner_.layers().looks_tokens_up() &&
               !step.awaits_masks &&
               std::ranges::all_of(step.turns, [](const Turn& turn) { return turn.drafts.empty(); }) &&
               !scheduler_.plan_drafts();
    step.for_each(
        [&](const Sequence& sequence, const Piece& piece, Place) { can &= sequence.can_anticipate(piece); });
    return can;
  }

  // Before the step in flight has ended, whose draws then reach this one on the device.
  void launch_early() {
    const Step& step = in_flight_.front();
    if (!can_anticipate(step)) return;
    step.for_each([](Sequence& sequence, const Piece& piece, Place place) {
      sequence.anticipate(piece, place.output);
    });
    // Requests that end may yet make room. An interruption would cost the cache, and a GPU's launch is short.
    if (!scheduler_.must_preempt()) launch(!decoder_.device().is_cuda());
  }

  // If that was not possible. The GPU still works while the host hashes, and while the caller does.
  void launch_late() {
    if (!decoder_.device().is_cuda() || scheduler_.empty()) return;
    try {
      launch(false);
    } catch (const std::exception&) {
      if (ranks_.size() > 1) throw;  // Otherwise the next step meets the same error.
    }
  }

  Finished finish() {
    if (in_flight_.front().awaits_masks) {  // They have until the logits exist, and no longer.
      await_first();
      static_cast<void>(collect_masks(in_flight_.front()));
      launch_extras(in_flight_.front());
    }
    const PassResults results = await_first();
    ranks_.require_alive();  // Or the collectives may have been cut short.
    const Step step = std::move(in_flight_.front());
    in_flight_.pop_front();
    ++steps_;
    early_steps_ += step.is_early ? 1 : 0;
    most_streams_ = std::max(most_streams_, std::ssize(step.turns));

    std::vector<Advance> advances;
    std::list<Sequence> ended;
    step.for_each([&](Sequence& sequence, const Piece& piece, Place place) {
      const PassResults own =
          results.part(place.row, std::ssize(piece.tokens), place.output, std::ssize(piece.outputs));
      const std::int64_t tokens = sequence.accept(piece, own, decoder_.sizes().layers);
      sequence.residence.last_row = {step.number,
                                     place.row + sequence.residence.model.cached - 1 - piece.position};
      const std::int64_t for_prompt = sequence.outputs_for_prompt(piece);
      if (tokens > 0 || sequence.has_ended())
        advances.push_back({&sequence, tokens, place.output + for_prompt});
      if (sequence.has_ended()) remove(sequence, ended);
    });
    if (in_flight_.empty()) {
      launch_late();
    } else {  // Its tokens are now known, and it has lost the rows that were dropped.
      in_flight_.front().for_each(
          [&](Sequence& sequence, const Piece& piece, Place) { scheduler_.publish(sequence, piece.end()); });
    }
    return {step.ticket, step.pass.wants_logits, std::move(advances), std::move(ended)};
  }

  void report(std::vector<Advance>& advances, const ArrivingLogits& logits, bool has_logits) {
    const auto rows_of = [&](const Advance& advance) {
      return logits.rows(advance.first_output, advance.tokens);
    };
    const std::int64_t hashed = has_logits ? std::ssize(advances) : 0;
    const std::int64_t together = Sha256::best_together(ceil_div(hashed, thread_count()));
    parallel_for(hashed, together, [&](std::int64_t first, std::int64_t end) {
      std::vector<Sequence::Logits> some;
      for (std::int64_t i = first; i < end; ++i) some.push_back({advances[i].sequence, rows_of(advances[i])});
      Sequence::hash(some);
    });
    std::ranges::sort(advances, {}, [](const Advance& advance) { return advance.sequence->id(); });
    std::exception_ptr failure;
    for (Advance& advance : advances) {
      auto& [sequence, tokens, first_output] = advance;
      try {
        if (sequence->request().on_logits && tokens > 0) sequence->request().on_logits(rows_of(advance));
      } catch (...) {
        if (!failure) failure = std::current_exception();
        cancel(sequence->id());
        continue;
      }
      progress_.push_back(sequence->take_progress(tokens));
    }
    if (failure) std::rethrow_exception(failure);
  }

  std::shared_ptr<const LoadedModel> model_;
  const Decoder& decoder_;
  const Ranks& ranks_;
  Lockstep::Id id_ = -1;
  std::shared_ptr<const LoadedModel> draft_model_;
  EngineOptions options_;
  Work work_ = decoder_.layout().total_work() + drafter_work();
  StepSize step_size_;
  PassShape capacity_;
  Division division_;
  CacheSize::Costs cache_costs_;
  CacheSize cache_size_;
  Scheduler scheduler_;
  PassRunner runner_;
  std::optional<Drafter> drafter_;

  std::deque<Step> in_flight_;  // The oldest first. There are two only within step(), or after it has thrown.
  std::vector<Progress> progress_;  // Not yet reported.
  std::uint64_t weights_version_ = model_->weights_version();
  bool demand_has_changed_ = false;
  bool polls_ = true;  // Before each op.
  RequestId next_id_ = 0;
  std::int64_t launched_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t early_steps_ = 0;
  std::int64_t most_streams_ = 0;
};

Engine::Engine(const Model& model, EngineOptions options) {
  const std::shared_ptr<const LoadedModel> draft_model =
      options.draft_model ? options.draft_model->loaded_ : nullptr;
  const Decoder& decoder = model.loaded_->decoder();
  options = checked_options(std::move(options), decoder.device());
  if (options.draft_head && !decoder.has_draft_head())
    refuse("draft_head needs a model that was loaded with its draft head");
  if (draft_model && decoder.ranks().size() != draft_model->decoder().ranks().size()) {
    refuse("the draft model has {} ranks, but the model has {}", draft_model->decoder().ranks().size(),
           decoder.ranks().size());
  }
  if (draft_model) draft_model->decoder().ranks().require_alive();
  const Lockstep::Id id = model.loaded_->lockstep().make_engine(
      model.loaded_->id(), draft_model ? std::optional(draft_model->id()) : std::nullopt, options,
      [&] { state_ = std::make_unique<State>(model.loaded_, draft_model, options); });
  state_->take_id(id);
}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::check(const Request& request) const { state_->check(request); }
RequestId Engine::submit(Request request) { return state_->submit(std::move(request)); }
std::optional<Completion> Engine::cancel(RequestId id) { return state_->cancel(id); }
bool Engine::idle() const { return state_->idle(); }
std::vector<Progress> Engine::step() { return state_->step(); }
EngineStats Engine::stats() const { return state_->stats(); }

std::vector<Completion> Engine::complete(std::vector<Request> requests) {
  if (!idle()) refuse("complete() needs an idle engine");
  std::vector<RequestId> ids;
  std::vector<Completion> completions(requests.size());
  try {
    for (Request& request : requests) ids.push_back(submit(std::move(request)));
    while (!idle()) {
      for (Progress& progress : step()) {
        if (progress.completion) completions[progress.id - ids.front()] = std::move(*progress.completion);
      }
    }
  } catch (...) {
    for (const RequestId id : ids) cancel(id);
    throw;
  }
  return completions;
}

}  // namespace samebits
