#include "samebits/engine.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <list>
#include <thread>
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
        scheduler_(options_, capacity_, step_costs(), cache_costs().state_bytes > 0),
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
      if (turns_.empty()) {
        std::this_thread::sleep_for(std::chrono::microseconds(500));  // For a mask.
      } else {
        finish();
      }
    }
    return std::exchange(progress_, {});
  }

  [[nodiscard]] EngineStats stats() const {
    EngineStats stats{.steps = steps_, .most_streams = most_streams_};
    scheduler_.add_to(stats);
    stats.max_length = cache_size_.room_for(decoder_.sizes().context_limit, scheduler_.room());
    runner_.add_to(stats);
    if (draft_runner_) draft_runner_->add_to(stats);
    return stats;
  }

 private:
  // A sequence that has new tokens, and the first of the outputs that they came from.
  struct Advance {
    Sequence* sequence;
    std::int64_t tokens;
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
    // A row whose mask is late is taken back like a draft.
    return {room.pages, options_.page_size, room.states,
            std::max(static_cast<int>(options_.draft_tokens), 1)};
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

  [[nodiscard]] StallBound::Costs step_costs() const {
    const Work work = decoder_.layout().total_work();
    return {drafter_ ? work + drafter_->decoder().layout().total_work() : work,
            cache_costs().page_bytes / options_.page_size};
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

  void copy_states(const std::vector<StateCopy>& copies) {
    runner_.copy_states(copies);
    if (draft_runner_) draft_runner_->copy_states(copies);
  }

  void launch() try {
    if (demand_has_changed_) grow_cache();
    Schedule step = scheduler_.next_step(step_size_.rows());
    turns_ = std::move(step.turns);
    copy_states(step.copies.before);
    if (!turns_.empty()) launch_pass();
    copy_states(step.copies.after);
  } catch (...) {
    restart();
    throw;
  }

  void launch_pass() {
    if (draft_runner_) draft_with_model(*draft_runner_, turns_, decoder_.sizes().vocabulary);
    pass_ = {};
    for (Turn& turn : turns_) {
      const Sequence& sequence = *turn.sequence;
      if (!draft_runner_) turn.drafts = look_up_drafts(sequence.tokens(), turn.draft_room);
      pass_.pieces.push_back(sequence.piece(turn.count, turn.drafts));
      pass_.wants_logits |= sequence.wants_logits(pass_.pieces.back());
      pass_.wants_experts |= sequence.request().record_experts;
      pass_.wants_blocks |= sequence.request().record_blocks;
    }
    runner_.launch(pass_);
    awaits_masks_ = !collect_masks();
    if (!awaits_masks_) launch_extras();
    const std::size_t bytes =
        runner_.bytes_for_rows() + (draft_runner_ ? draft_runner_->bytes_for_rows() : 0);
    step_size_.note_step(PassShape::of(pass_).rows, bytes, scheduler_.size() == 1);
  }

  // Whether the step in flight now has all of its own.
  bool collect_masks() {
    bool has_all = true;
    for (std::size_t i = 0; i < turns_.size(); ++i) {
      if (turns_[i].sequence == nullptr) continue;
      turns_[i].sequence->collect_masks();
      has_all &= !turns_[i].sequence->lacks_mask(pass_.pieces[i]);
    }
    return has_all;
  }

  void launch_extras() {
    std::vector<ExtraDraw> extras;
    std::int64_t output = 0;
    for (std::size_t i = 0; i < turns_.size(); ++i) {
      if (turns_[i].sequence != nullptr) turns_[i].sequence->add_extras(pass_.pieces[i], output, extras);
      output += std::ssize(pass_.pieces[i].outputs);
    }
    runner_.add_extras(extras);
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
    if (awaits_masks_) {  // They have until the logits exist, and no longer.
      runner_.abandon();
      collect_masks();
      launch_extras();
    }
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
        const std::int64_t for_prompt =
            std::max<std::int64_t>(turn.sequence->prompt_length() - 1 - turn.sequence->next_output(), 0);
        const std::int64_t tokens = turn.sequence->accept(*piece, own, decoder_.sizes().layers);
        if (tokens > 0 || turn.sequence->has_ended())
          advances.push_back({turn.sequence, tokens, output + for_prompt});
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
  bool awaits_masks_ = false;  // The step in flight has yet to get its extra draws.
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
