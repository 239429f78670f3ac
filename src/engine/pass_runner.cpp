#include "engine/pass_runner.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/stream.hpp"
#include "engine/hooks.hpp"
#include "samebits/error.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kDrawWords = 3;

}  // namespace

PassRunner::OnHost::OnHost(Device device)
    : staging(device),
      experts(device),
      blocks(device),
      trace(device),
      extras{.buffer = HostBuffer(device)},
      has_run(device),
      arriving(device) {}

PassRunner::PassRunner(const LoadedModel& model, const LayerRunner::Settings& settings, bool traces)
    : decoder_(model.decoder()),
      stream_(make_stream(decoder_.device())),
      layers_(decoder_, decoder_.layout(), settings, stream_.get()),
      storage_(decoder_.device()),
      draws_(storage_.packed(DType::i32, {kDrawWords * settings.capacity.outputs})),
      extras_(decoder_.device(), stream_.get(), settings.capacity.outputs, decoder_.sizes().vocabulary),
      on_host_{OnHost(decoder_.device()), OnHost(decoder_.device())},
      logits_download_(decoder_.device()) {
  const ModelSizes& sizes = decoder_.sizes();
  const std::int64_t rows = settings.capacity.rows;
  trace_ = storage_.packed(DType::f32, {rows, traces ? sizes.layers * sizes.streams * sizes.hidden : 0});
  if (traces) layers_.execute().add(tracing(trace_));
  if (model.fault() != PlantedFault::none)
    layers_.execute().add(planting(model.fault(), decoder_, storage_, rows));
}

void PassRunner::drain_quietly() {
  try {
    drain();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost GPU uses no memory either.
  }
}

PassRunner::Ticket PassRunner::launch(const Pass& pass, TokenFeed feed) {
  std::int64_t row = 0;
  for (const Piece& piece : pass.pieces) {
    if (piece.drawn_by >= 0) feed.add(drawn_[piece.drawn_by], row);
    row += std::ssize(piece.tokens);
  }
  const bool all_draw =
      std::ranges::none_of(pass.pieces, [](const Piece& piece) { return piece.outputs.empty(); });

  last_ = 1 - last_;
  const LayerRunner::Uploaded uploaded = layers_.upload(pass, feed, all_draw, on_host_[last_].staging);
  layers_.run(uploaded, [this](Forward& forward) { decoder_.forward(forward); });
  if (uploaded.shape.outputs > 0) draw(uploaded);
  download(pass, uploaded.used, uploaded.shape);
  return last_;
}

void PassRunner::add_extras(const std::vector<ExtraDraw>& extras) {
  if (extras.empty()) return;
  extras_.queue(layers_.execute(), layers_.logits(std::ssize(drawn_)), extras, on_host_[last_].extras,
                drawn_);
  on_host_[last_].has_run.record(stream_.get());
}

Sample PassRunner::with_draws(Sample sample, const TensorView& block) {
  const std::int64_t outputs = block.elements() / kDrawWords;
  sample.logprobs = TensorView::packed(block.data, DType::f32, {outputs, 2}, block.device);
  sample.ids = block.slice(0, 2 * outputs, outputs);
  return sample;
}

// It is in no graph, so that the layers need not wait for the download of the pass before.
void PassRunner::draw(const LayerRunner::Uploaded& pass) {
  logits_download_.hold_back(stream_.get());
  const TensorView all = layers_.activations().normed().slice(0, 0, pass.shape.rows);
  layers_.draw(pass, pass.shape.gathers ? layers_.gather(all, pass.arrays.output_rows) : all,
               with_draws(pass.arrays.sample, draws_.slice(0, 0, kDrawWords * pass.shape.outputs)));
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
      .experts = fetch(if_wanted(pass.wants_experts, layers_.activations().buffer(kChosenExperts), used.rows),
                       host.experts),
      .blocks = fetch(if_wanted(pass.wants_blocks, layers_.activations().buffer(kChosenBlocks), used.rows),
                      host.blocks),
      .trace = fetch(trace_.slice(0, 0, used.rows), host.trace)};
  host.extras.sizes = {};
  host.has_run.record(stream_.get());

  const TensorView draws = draws_.slice(0, 0, kDrawWords * padded.outputs);
  const std::int64_t columns = pass.wants_logits ? decoder_.sizes().vocabulary : 0;
  logits_download_.start(draws, layers_.logits(used.outputs).slice(1, 0, columns), host.has_run,
                         host.arriving);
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

void PassRunner::add_to(EngineStats& stats) const {
  layers_.add_to(stats);
  stats.working_bytes += storage_.bytes() + extras_.device_bytes();
}

}  // namespace samebits
