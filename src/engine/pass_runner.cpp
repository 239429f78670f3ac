#include "engine/pass_runner.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/portable.hpp"
#include "core/power_of_two.hpp"
#include "core/stream.hpp"
#include "engine/hooks.hpp"
#include "samebits/embedding.hpp"
#include "samebits/error.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kDrawWords = 3;

}  // namespace

PassRunner::PassRunner(const LoadedModel& model, const Settings& settings)
    : decoder_(model.decoder()),
      settings_(settings),
      stream_(make_stream(decoder_.device())),
      execute_(decoder_.device(), stream_.get(), settings.numerics),
      graphs_(decoder_.device(), stream_.get()),
      cache_(decoder_.layout(), decoder_.device(), settings.largest_cache),
      arrays_(DType::i32, {array_words(settings.largest_cache.pages)}, decoder_.device()),
      storage_(decoder_.device()),
      gathered_(
          storage_.aligned_rows(decoder_.dtype(), {settings.capacity.outputs, decoder_.sizes().hidden})),
      logits_(DType::f32,
              {settings.capacity.outputs, Storage::aligned_columns(DType::f32, decoder_.sizes().vocabulary)},
              decoder_.device()),
      draws_(storage_.packed(DType::i32, {kDrawWords * settings.capacity.outputs})),
      extras_(decoder_.device(), stream_.get(), settings.capacity.outputs, decoder_.sizes().vocabulary),
      host_arrays_(decoder_.device()),
      host_draws_(decoder_.device()),
      host_experts_(decoder_.device()),
      host_blocks_(decoder_.device()),
      host_looked_up_(decoder_.device()),
      host_trace_(decoder_.device()),
      results_have_arrived_(decoder_.device()),
      logits_download_(decoder_.device(), settings.capacity.outputs, decoder_.sizes().vocabulary) {
  const ModelSizes& sizes = decoder_.sizes();
  const std::int64_t rows = settings.capacity.rows;
  trace_ =
      storage_.packed(DType::f32, {rows, settings.trace ? sizes.layers * sizes.streams * sizes.hidden : 0});
  execute_.add(polling(settings.poll));
  if (settings.trace) execute_.add(tracing(trace_));
  if (model.fault() != PlantedFault::none) execute_.add(planting(model.fault(), decoder_, storage_, rows));
}

PassRunner::~PassRunner() {
  try {
    abandon();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost GPU uses no memory either.
  }
}

// Requests that share a prefix each list its pages.
std::int64_t PassRunner::array_words(std::int64_t pages) const {
  const std::int64_t in_context = ceil_div(decoder_.sizes().context_limit, settings_.largest_cache.page_size);
  return PassArrays::words_before_pages(settings_.capacity) +
         settings_.capacity.pieces * std::min(pages, in_context);
}

void PassRunner::grow_cache(const CacheShape& shape) {
  arrays_.grow_to(array_words(shape.pages));
  cache_.grow(shape);
}

void PassRunner::make_room(const PassShape& shape) {
  constexpr std::int64_t kLeastRows = 512;  // So that a growing batch keeps its graphs.
  if (shape.outputs > 0) logits_.grow_to(std::min(power_of_two(shape.outputs), settings_.capacity.outputs));
  if (activations_ && activations_->rows() >= shape.rows) return;
  graphs_.clear();
  activations_.reset();  // First, since both may not fit.
  activations_ = std::make_unique<Activations>(
      decoder_.layout(), decoder_.sizes(), decoder_.dtype(), decoder_.device(),
      std::min(power_of_two(std::max(shape.rows, kLeastRows)), settings_.capacity.rows));
}

bool PassRunner::takes_graph(const Pass& pass) const {
  return std::ranges::all_of(pass.pieces, [this](const Piece& piece) {
    return !piece.outputs.empty() && std::ssize(piece.tokens) <= settings_.longest_graphed_piece;
  });
}

void PassRunner::launch(const Pass& pass) {
  const PassShape used = PassShape::of(pass);
  const bool graphed = takes_graph(pass);
  const PassShape shape = graphed ? GraphCache::padded(used, settings_.capacity) : used;
  make_room(shape);
  extras_.clear();
  const TensorView staged = host_arrays_.view(DType::i32, {arrays_.rows()});
  const std::int64_t words = PassArrays(staged, shape).write(pass, settings_.largest_cache.page_size);
  queue_copy(staged.slice(0, 0, words), arrays_.view().slice(0, 0, words), stream_.get());
  if (activations_->buffer(kLookedUp).elements() > 0) upload_looked_up(pass, shape.rows);

  if (std::exchange(graphed_workspace_bytes_, execute_.workspace_bytes()) != execute_.workspace_bytes())
    graphs_.clear();
  if (graphed) {
    graphs_.run(shape, [&] { compute(shape); });
  } else {
    compute(shape);
  }
  download(pass, used, shape);
}

void PassRunner::add_extras(const std::vector<ExtraDraw>& extras) {
  if (extras.empty()) return;
  extras_.queue(execute_, logits_of(results_.ids.elements()), extras);
  results_have_arrived_.record(stream_.get());
}

void PassRunner::copy_states(std::span<const StateCopy> copies) {
  for (const auto& [from, to] : copies) cache_.copy_state(from, to, stream_.get());
}

TensorView PassRunner::logits_of(std::int64_t outputs) const {
  return logits_.view().slice(0, 0, outputs).slice(1, 0, decoder_.sizes().vocabulary);
}

void PassRunner::upload_looked_up(const Pass& pass, std::int64_t rows) {
  std::vector<std::array<Token, 3>> contexts;
  for (const Piece& piece : pass.pieces) {
    std::array<Token, 3> context{piece.before[0], piece.before[1]};
    for (const Token token : piece.tokens) contexts.push_back(context = {token, context[0], context[1]});
  }
  contexts.resize(rows, {-1, -1, -1});
  const TensorView target = activations_->buffer(kLookedUp).slice(0, 0, rows);
  const TensorView staged = host_looked_up_.view(target.dtype, target.shape);
  decoder_.look_up(TensorView::packed(contexts.data(), DType::i32, {rows, 3}), staged);
  queue_copy(staged, target, stream_.get());
}

Sample PassRunner::with_draws(Sample sample, const TensorView& block, std::int64_t outputs) {
  sample.logprobs = TensorView::packed(block.data, DType::f32, {outputs, 2}, block.device);
  sample.ids = block.slice(0, 2 * outputs, outputs);
  return sample;
}

void PassRunner::compute(const PassShape& shape) {
  const PassArrays arrays(arrays_.view(), shape);
  Forward pass(execute_, arrays.batch, cache_, *activations_);
  TensorView hidden = decoder_.forward(pass);
  if (shape.outputs == 0) return;
  if (shape.gathers) {
    const TensorView all = std::exchange(hidden, gathered_.slice(0, 0, shape.outputs));
    execute_(Embedding{.ids = arrays.output_rows, .table = all, .out = hidden});
  }
  Sample sample = with_draws(arrays.sample, draws_, shape.outputs);
  sample.logits = logits_of(shape.outputs);
  decoder_.logits(pass, hidden, sample.logits);
  execute_(sample);
}

void PassRunner::download(const Pass& pass, const PassShape& used, const PassShape& padded) {
  const auto fetch = [this](const TensorView& source, HostBuffer& buffer) {
    const TensorView target = buffer.view(source.dtype, source.shape);
    queue_copy(source, target, stream_.get());
    return target;
  };
  const auto if_wanted = [](bool wanted, const TensorView& all, std::int64_t rows) {
    return all.slice(0, 0, rows).slice(1, 0, wanted ? all.shape[1] : 0);
  };
  const Sample drawn =
      with_draws({}, fetch(draws_.slice(0, 0, kDrawWords * padded.outputs), host_draws_), padded.outputs);
  results_ = {.ids = drawn.ids,
              .logprobs = drawn.logprobs,
              .experts = fetch(if_wanted(pass.wants_experts, activations_->buffer(kChosenExperts), used.rows),
                               host_experts_),
              .blocks = fetch(if_wanted(pass.wants_blocks, activations_->buffer(kChosenBlocks), used.rows),
                              host_blocks_),
              .trace = fetch(trace_.slice(0, 0, used.rows), host_trace_)};
  results_have_arrived_.record(stream_.get());
  const std::int64_t columns = pass.wants_logits ? decoder_.sizes().vocabulary : 0;
  arriving_ =
      &logits_download_.start(logits_.view().slice(0, 0, used.outputs).slice(1, 0, columns), stream_.get());
}

PassResults PassRunner::wait() {
  results_have_arrived_.wait();
  return extras_.merged_into(results_);
}

void PassRunner::abandon() { synchronize(decoder_.device(), stream_.get()); }

std::size_t PassRunner::bytes_for_rows() const {
  return (activations_ ? activations_->bytes() : 0) + execute_.workspace_bytes();
}

void PassRunner::add_to(EngineStats& stats) const {
  stats.graph_captures += graphs_.captures();
  stats.graph_replays += graphs_.replays();
  stats.cache_bytes += cache_.bytes();
  stats.working_bytes += storage_.bytes() + bytes_for_rows() + arrays_.bytes() + logits_.bytes() +
                         logits_download_.device_bytes() + extras_.device_bytes();
  for (const auto& [op, variant] : execute_.variants()) {
    std::vector<std::string>& listed = stats.variants[std::string(op)];
    if (std::ranges::find(listed, variant) == listed.end()) listed.emplace_back(variant);
  }
}

}  // namespace samebits
