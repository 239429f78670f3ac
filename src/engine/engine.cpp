#include "samebits/engine.hpp"

#include <algorithm>
#include <exception>
#include <list>
#include <utility>

#include "core/parallel.hpp"
#include "core/portable.hpp"
#include "core/refuse.hpp"
#include "engine/cache_size.hpp"
#include "engine/checks.hpp"
#include "engine/drafts.hpp"
#include "engine/pass_runner.hpp"
#include "engine/scheduler.hpp"
#include "engine/step_size.hpp"

namespace samebits {

class Engine::State {
 public:
  State(std::shared_ptr<const LoadedModel> model, std::shared_ptr<const LoadedModel> drafter,
        EngineOptions options)
      : model_(std::move(model)),
        decoder_(model_->decoder()),
        drafter_(std::move(drafter)),
        options_(checked_options(std::move(options), decoder_.device())),
        step_size_(options_, decoder_.sizes(), decoder_.device(),
                   options_.trace_layers || model_->fault() != PlantedFault::none),
        capacity_(step_size_.capacity()),
        cache_size_(options_, capacity_.pieces, decoder_.sizes().context_limit, decoder_.device(),
                    cache_costs()),
        scheduler_(scheduling(), capacity_),
        runner_(*model_, runner_settings(capacity_, options_.draft_tokens + 1, options_.trace_layers)) {
    // After a step that accepted all of a sequence's drafts, the draft model is one token behind.
    const PassShape drafting{
        .rows = capacity_.rows + capacity_.pieces, .pieces = capacity_.pieces, .outputs = capacity_.pieces};
    if (drafter_) draft_runner_.emplace(*drafter_, runner_settings(drafting, 2, false));
    grow_cache();
  }

  void check(const Request& request) const {
    model_->require_whole();
    check_request(request, decoder_.sizes());
    cache_size_.check_fits(Sequence::longest(request, decoder_.sizes().context_limit), scheduler_.room());
  }

  RequestId submit(Request request) {
    check(request);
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
    for (Turn& turn : turns_) {
      if (turn.sequence == sequence) turn.sequence = nullptr;
    }
    std::list<Sequence> removed;
    remove(*sequence, removed);
    return removed.front().take_completion();
  }

  [[nodiscard]] bool idle() const { return scheduler_.empty() && progress_.empty(); }

  std::vector<Progress> step() {
    if (progress_.empty() && !scheduler_.empty()) {
      if (options_.poll) options_.poll();
      model_->require_whole();
      if (weights_version_ != model_->weights_version()) restart();
      if (turns_.empty()) launch();
      finish();
    }
    return std::exchange(progress_, {});
  }

  [[nodiscard]] EngineStats stats() const {
    EngineStats stats{.steps = steps_,
                      .most_streams = most_streams_,
                      .preemptions = scheduler_.preemptions(),
                      .cache_tokens = scheduler_.room().pages * options_.page_size};
    runner_.add_to(stats);
    if (draft_runner_) draft_runner_->add_to(stats);
    return stats;
  }

 private:
  // A sequence that has new tokens, and the first of the outputs that they came from.
  struct Advance {
    Sequence* sequence;
    std::vector<Token> tokens;
    std::int64_t first_output;
  };

  PassRunner::Settings runner_settings(const PassShape& capacity, std::int64_t longest_decoding_piece,
                                       bool trace) {
    return {capacity,
            cache_shape(cache_size_.largest()),
            options_.graphs == true ? longest_decoding_piece : 0,
            options_.numerics,
            trace,
            [this] {
              if (options_.poll && !is_ahead_) options_.poll();
            }};
  }

  [[nodiscard]] CacheShape cache_shape(const CacheRoom& room) const {
    return {room.pages, options_.page_size, room.states, static_cast<int>(options_.draft_tokens)};
  }

  // Of both models.
  [[nodiscard]] CacheSize::Costs cache_costs() const {
    const auto bytes_for = [this](const CacheRoom& room) {
      std::size_t bytes = 0;
      for (const auto& model : {model_, drafter_}) {
        if (model) bytes += ModelCache::bytes_for(model->decoder().layout(), cache_shape(room));
      }
      return static_cast<std::int64_t>(bytes);
    };
    return {bytes_for({.pages = 1}), bytes_for({.states = 1})};
  }

  // A recurrent state is kept only for a sequence's end, so no other could start from its pages.
  [[nodiscard]] EngineOptions scheduling() const {
    EngineOptions options = options_;
    options.reuse_prefixes &= cache_costs().state_bytes == 0;
    return options;
  }

  void remove(const Sequence& sequence, std::list<Sequence>& out) {
    scheduler_.remove(sequence, out);
    demand_has_changed_ = true;
  }

  // Drops the step in flight and all that is cached.
  void restart() {
    turns_.clear();
    scheduler_.restart();
    weights_version_ = model_->weights_version();
    runner_.abandon();
    if (draft_runner_) draft_runner_->abandon();
  }

  void grow_cache() {
    const CacheRoom room = cache_size_.wanted(scheduler_.demand(), scheduler_.room());
    if (room != scheduler_.room()) {
      runner_.grow_cache(cache_shape(room));
      if (draft_runner_) draft_runner_->grow_cache(cache_shape(room));
      scheduler_.grow(room);
    }
    demand_has_changed_ = false;
  }

  void launch() try {
    if (demand_has_changed_) grow_cache();
    turns_ = scheduler_.next_step(step_size_.rows());
    if (draft_runner_) draft_with_model(*draft_runner_, turns_, decoder_.sizes().vocabulary);
    pass_ = {};
    for (Turn& turn : turns_) {
      const Sequence& sequence = *turn.sequence;
      if (!draft_runner_) turn.drafts = look_up_drafts(sequence.tokens(), turn.draft_room);
      pass_.pieces.push_back(sequence.piece(turn.count, turn.drafts));
      pass_.wants_logits |= sequence.wants_logits();
      pass_.wants_experts |= sequence.request().record_experts;
      pass_.wants_blocks |= sequence.request().record_blocks;
    }
    runner_.launch(pass_);
    const std::size_t bytes =
        runner_.bytes_for_rows() + (draft_runner_ ? draft_runner_->bytes_for_rows() : 0);
    step_size_.note_step(PassShape::of(pass_).rows, bytes, scheduler_.size() == 1);
  } catch (...) {
    restart();
    throw;
  }

  // The GPU then works while the host hashes, and while the caller does whatever it does.
  void launch_ahead() {
    if (!decoder_.device().is_cuda() || scheduler_.empty()) return;
    is_ahead_ = true;
    try {
      launch();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next step meets the same error.
    }
    is_ahead_ = false;
  }

  void finish() {
    const PassResults results = runner_.wait();
    ++steps_;
    most_streams_ = std::max(most_streams_, std::ssize(turns_));
    std::vector<Advance> advances;
    std::list<Sequence> ended;
    std::int64_t row = 0;
    std::int64_t output = 0;
    auto piece = pass_.pieces.begin();
    for (const Turn& turn : std::exchange(turns_, {})) {
      const PassResults own =
          results.part(row, std::ssize(piece->tokens), output, std::ssize(piece->outputs));
      if (turn.sequence != nullptr) {
        const std::vector<Token> tokens = turn.sequence->accept(*piece, own, decoder_.sizes().layers);
        if (!piece->outputs.empty()) advances.push_back({turn.sequence, tokens, output});
        if (turn.sequence->has_ended()) remove(*turn.sequence, ended);
      }
      row += std::ssize(piece->tokens);
      output += std::ssize((piece++)->outputs);
    }
    const ArrivingLogits& logits = runner_.logits();
    const bool has_logits = pass_.wants_logits;
    launch_ahead();
    report(advances, logits, has_logits);
  }

  void report(std::vector<Advance>& advances, const ArrivingLogits& logits, bool has_logits) {
    const auto rows_of = [&](const Advance& advance) {
      return logits.rows(advance.first_output, std::ssize(advance.tokens));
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
        if (sequence->request().on_logits && !tokens.empty()) sequence->request().on_logits(rows_of(advance));
      } catch (...) {
        if (!failure) failure = std::current_exception();
        cancel(sequence->id());
        continue;
      }
      progress_.push_back({sequence->id(), std::move(tokens)});
      if (sequence->has_ended()) progress_.back().completion = sequence->take_completion();
    }
    if (failure) std::rethrow_exception(failure);
  }

  std::shared_ptr<const LoadedModel> model_;
  const Decoder& decoder_;
  std::shared_ptr<const LoadedModel> drafter_;
  EngineOptions options_;
  StepSize step_size_;
  PassShape capacity_;
  CacheSize cache_size_;
  Scheduler scheduler_;
  PassRunner runner_;
  std::optional<PassRunner> draft_runner_;

  std::vector<Turn> turns_;  // Of the step in flight. A cancelled one has no sequence.
  Pass pass_;
  std::vector<Progress> progress_;  // Not yet reported.
  std::uint64_t weights_version_ = model_->weights_version();
  bool demand_has_changed_ = false;
  bool is_ahead_ = false;
  RequestId next_id_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t most_streams_ = 0;
};

Engine::Engine(const Model& model, EngineOptions options) {
  std::shared_ptr<const LoadedModel> drafter = options.draft_model ? options.draft_model->loaded_ : nullptr;
  state_ = std::make_unique<State>(model.loaded_, std::move(drafter), std::move(options));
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
