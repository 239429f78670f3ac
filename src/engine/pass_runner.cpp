#include "engine/pass_runner.hpp"

#include <algorithm>
#include <array>
#include <numeric>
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

PassRunner::OnHost::OnHost(Device device)
    : arrays(device),
      looked_up(device),
      experts(device),
      blocks(device),
      trace(device),
      extras{.buffer = HostBuffer(device)},
      has_run(device),
      arriving(device) {}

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
      on_host_{OnHost(decoder_.device()), OnHost(decoder_.device())},
      logits_download_(decoder_.device()) {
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
    drain();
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
  drain();  // Tables that a pass in flight reads are written anew.
  arrays_.grow_to(array_words(shape.pages));
  cache_.grow(shape);
}

void PassRunner::make_room(const PassShape& shape) {
  constexpr std::int64_t kLeastRows = 512;  // So that a growing batch keeps its graphs.
  if (shape.outputs > 0) logits_.grow_to(std::min(power_of_two(shape.outputs), settings_.capacity.outputs));
  if (activations_ && activations_->rows() >= shape.rows) return;
  drain();  // A pass in flight uses them.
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

PassRunner::Ticket PassRunner::launch(const Pass& pass) {
  const PassShape used = PassShape::of(pass, settings_.largest_cache.page_size);
  const bool graphed = takes_graph(pass);
  const PassShape shape = graphed ? GraphCache::padded(used, settings_.capacity) : used;
  make_room(shape);
  last_ = 1 - last_;
  const TensorView staged = on_host_[last_].arrays.view(DType::i32, {arrays_.rows()});
  const std::int64_t words = PassArrays(staged, shape).write(pass, settings_.largest_cache.page_size);
  queue_copy(staged.slice(0, 0, words), arrays_.view().slice(0, 0, words), stream_.get());
  const PassArrays arrays(arrays_.view(), shape);
  feed_back(pass, arrays.batch.ids);
  if (looks_tokens_up()) upload_looked_up(pass, shape.rows);

  if (std::exchange(graphed_workspace_bytes_, execute_.workspace_bytes()) != execute_.workspace_bytes())
    graphs_.clear();
  const auto run_layers = [&] {
    Forward forward(execute_, arrays.batch, cache_, *activations_);
    decoder_.forward(forward);
  };
  graphed ? graphs_.run(shape, run_layers) : run_layers();
  if (shape.outputs > 0) draw(arrays, shape);
  download(pass, used, shape);
  return last_;
}

void PassRunner::add_extras(const std::vector<ExtraDraw>& extras) {
  if (extras.empty()) return;
  extras_.queue(execute_, logits_of(std::ssize(drawn_)), extras, on_host_[last_].extras, drawn_);
  on_host_[last_].has_run.record(stream_.get());
}

void PassRunner::copy_in_cache(std::span<const CacheCopy> copies) {
  for (const auto& [of, from, to] : copies) {
    of == CacheCopy::Of::page ? cache_.copy_page(from, to, stream_.get())
                              : cache_.copy_state(from, to, stream_.get());
  }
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
  const TensorView staged = on_host_[last_].looked_up.view(target.dtype, target.shape);
  decoder_.look_up(TensorView::packed(contexts.data(), DType::i32, {rows, 3}), staged);
  queue_copy(staged, target, stream_.get());
}

// Steps keep the order of their sequences, so most take one copy.
void PassRunner::feed_back(const Pass& pass, const TensorView& ids) {
  struct Run {
    const Token* source;
    std::int64_t row;
    std::int64_t count;
  };
  std::vector<Run> runs;
  std::int64_t row = 0;
  for (const Piece& piece : pass.pieces) {
    if (piece.drawn_by >= 0) {
      const Token* source = drawn_[piece.drawn_by];
      if (runs.empty() || runs.back().source + runs.back().count != source ||
          runs.back().row + runs.back().count != row)
        runs.push_back({source, row, 0});
      ++runs.back().count;
    }
    row += std::ssize(piece.tokens);
  }
  for (const Run& run : runs) {
    queue_copy(TensorView::packed(run.source, DType::i32, {run.count}, ids.device),
               ids.slice(0, run.row, run.count), stream_.get());
  }
}

Sample PassRunner::with_draws(Sample sample, const TensorView& block) {
  const std::int64_t outputs = block.elements() / kDrawWords;
  sample.logprobs = TensorView::packed(block.data, DType::f32, {outputs, 2}, block.device);
  sample.ids = block.slice(0, 2 * outputs, outputs);
  return sample;
}

// It is in no graph, so that the layers need not wait for the download of the pass before.
void PassRunner::draw(const PassArrays& arrays, const PassShape& shape) {
  logits_download_.hold_back(stream_.get());
  const Forward pass(execute_, arrays.batch, cache_, *activations_);
  TensorView hidden = pass.normed;
  if (shape.gathers) {
    const TensorView all = std::exchange(hidden, gathered_.slice(0, 0, shape.outputs));
    execute_(Embedding{.ids = arrays.output_rows, .table = all, .out = hidden});
  }
  Sample sample = with_draws(arrays.sample, draws_.slice(0, 0, kDrawWords * shape.outputs));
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
  OnHost& host = on_host_[last_];
  host.results = {
      .experts =
          fetch(if_wanted(pass.wants_experts, activations_->buffer(kChosenExperts), used.rows), host.experts),
      .blocks =
          fetch(if_wanted(pass.wants_blocks, activations_->buffer(kChosenBlocks), used.rows), host.blocks),
      .trace = fetch(trace_.slice(0, 0, used.rows), host.trace)};
  host.extras.sizes = {};
  host.has_run.record(stream_.get());

  const TensorView draws = draws_.slice(0, 0, kDrawWords * padded.outputs);
  const std::int64_t columns = pass.wants_logits ? decoder_.sizes().vocabulary : 0;
  logits_download_.start(draws, logits_of(used.outputs).slice(1, 0, columns), host.has_run, host.arriving);
  drawn_.resize(padded.outputs);
  std::iota(drawn_.begin(), drawn_.end(), with_draws({}, draws).ids.as<const Token>());
}

PassResults PassRunner::wait(Ticket pass) {
  OnHost& host = on_host_[pass];
  host.has_run.wait();
  const Sample drawn = with_draws({}, host.arriving.draws());
  host.results.ids = drawn.ids;
  host.results.logprobs = drawn.logprobs;
  return extras_.merged_into(host.results, host.extras);
}

void PassRunner::drain() { synchronize(decoder_.device(), stream_.get()); }

std::size_t PassRunner::bytes_for_rows() const {
  return (activations_ ? activations_->bytes() : 0) + execute_.workspace_bytes();
}

void PassRunner::add_to(EngineStats& stats) const {
  stats.graph_captures += graphs_.captures();
  stats.graph_replays += graphs_.replays();
  stats.cache_bytes += cache_.bytes();
  stats.working_bytes +=
      storage_.bytes() + bytes_for_rows() + arrays_.bytes() + logits_.bytes() + extras_.device_bytes();
  for (const auto& [op, variant] : execute_.variants()) {
    std::vector<std::string>& listed = stats.variants[std::string(op)];
    if (std::ranges::find(listed, variant) == listed.end()) listed.emplace_back(variant);
  }
}

}  // namespace samebits
