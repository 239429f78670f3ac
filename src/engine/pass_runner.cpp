#include "engine/pass_runner.hpp"

#include <algorithm>
#include <utility>

#include "core/portable.hpp"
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
      storage_(decoder_.device()),
      activations_(decoder_.layout(), decoder_.sizes(), decoder_.dtype(), decoder_.device(),
                   settings.capacity.rows),
      gathered_(
          storage_.aligned_rows(decoder_.dtype(), {settings.capacity.outputs, decoder_.sizes().hidden})),
      logits_(storage_.aligned_rows(DType::f32, {settings.capacity.outputs, decoder_.sizes().vocabulary})),
      draws_(storage_.packed(DType::i32, {kDrawWords * settings.capacity.outputs})),
      host_arrays_(decoder_.device()),
      host_draws_(decoder_.device()),
      host_experts_(decoder_.device()),
      host_blocks_(decoder_.device()),
      host_looked_up_(decoder_.device()),
      host_trace_(decoder_.device()),
      host_logits_{HostBuffer(decoder_.device()), HostBuffer(decoder_.device())} {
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
    wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost GPU uses no memory either.
  }
}

void PassRunner::replace_cache(const CacheShape& shape) {
  wait();
  graphs_.clear();
  cache_.reset();
  if (shape.pages == 0) return;
  // Requests that share a prefix each list its pages.
  const std::int64_t listed =
      settings_.capacity.pieces *
      std::min(shape.pages, ceil_div(decoder_.sizes().context_limit, settings_.page_size));
  arrays_ =
      Tensor(DType::i32, {PassArrays::words_before_pages(settings_.capacity) + listed}, decoder_.device());
  cache_.emplace(decoder_.layout(), decoder_.device(), shape);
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
  const TensorView staged = host_arrays_.view(DType::i32, arrays_.view().shape);
  const std::int64_t words = PassArrays(staged, shape).write(pass, settings_.page_size);
  queue_copy(staged.slice(0, 0, words), arrays_.view().slice(0, 0, words), stream_.get());
  if (activations_.buffer(kLookedUp).elements() > 0) upload_looked_up(pass, shape.rows);

  if (std::exchange(graphed_workspace_bytes_, execute_.workspace_bytes()) != execute_.workspace_bytes())
    graphs_.clear();
  if (graphed) {
    graphs_.run(shape, [&] { compute(shape); });
  } else {
    compute(shape);
  }
  download(pass, used, shape);
}

void PassRunner::upload_looked_up(const Pass& pass, std::int64_t rows) {
  std::vector<std::array<Token, 3>> contexts;
  for (const Piece& piece : pass.pieces) {
    std::array<Token, 3> context{piece.before[0], piece.before[1]};
    for (const Token token : piece.tokens) contexts.push_back(context = {token, context[0], context[1]});
  }
  contexts.resize(rows, {-1, -1, -1});
  const TensorView target = activations_.buffer(kLookedUp).slice(0, 0, rows);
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
  const PassArrays arrays(arrays_, shape);
  Forward pass(execute_, arrays.batch, cache_.value(), activations_);
  TensorView hidden = decoder_.forward(pass);
  if (shape.outputs == 0) return;
  if (shape.gathers) {
    const TensorView all = std::exchange(hidden, gathered_.slice(0, 0, shape.outputs));
    execute_(Embedding{.ids = arrays.output_rows, .table = all, .out = hidden});
  }
  Sample sample = with_draws(arrays.sample, draws_, shape.outputs);
  sample.logits = logits_.slice(0, 0, shape.outputs);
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
  std::swap(host_logits_[0], host_logits_[1]);
  results_ = {.ids = drawn.ids,
              .logprobs = drawn.logprobs,
              .logits = fetch(if_wanted(pass.wants_logits, logits_, used.outputs), host_logits_[0]),
              .experts = fetch(if_wanted(pass.wants_experts, activations_.buffer(kChosenExperts), used.rows),
                               host_experts_),
              .blocks = fetch(if_wanted(pass.wants_blocks, activations_.buffer(kChosenBlocks), used.rows),
                              host_blocks_),
              .trace = fetch(trace_.slice(0, 0, used.rows), host_trace_)};
}

PassResults PassRunner::wait() {
  synchronize(decoder_.device(), stream_.get());
  return results_;
}

void PassRunner::add_to(EngineStats& stats) const {
  stats.graph_captures += graphs_.captures();
  stats.graph_replays += graphs_.replays();
  stats.cache_bytes += cache_ ? cache_->bytes() : 0;
  stats.working_bytes += storage_.bytes() + activations_.bytes() + execute_.workspace_bytes() +
                         (cache_ ? arrays_.view().span_bytes() : 0);
  for (const auto& [op, variant] : execute_.variants()) {
    std::vector<std::string>& listed = stats.variants[std::string(op)];
    if (std::ranges::find(listed, variant) == listed.end()) listed.emplace_back(variant);
  }
}

}  // namespace samebits
