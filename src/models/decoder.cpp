#include "models/decoder.hpp"

#include <algorithm>

#include "samebits/embedding.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits {

Needs Decoder::needs(std::int64_t rows) const {
  const Scratch counter(rows);
  Needs all = Needs::of(counter, {&head_}) | to_head_->needs(counter, dtype());
  for (const Layer& layer : layers_) {
    all = all | layer.to_mixer->needs(counter, dtype()) | layer.mixer->needs(counter, dtype()) |
          layer.to_feed_forward->needs(counter, dtype()) | layer.feed_forward.needs(counter, dtype());
    if (layer.ngrams) all = all | layer.ngrams->needs(counter, dtype());
  }
  return all;
}

bool Decoder::has_fp8_weights() const {
  return needs(1).fp8_columns > 0 || std::ranges::any_of(layers_, [](const Layer& layer) {
           return layer.feed_forward.has_fp8_experts();
         });
}

Activations Decoder::make_activations(Storage& storage, std::int64_t rows) const {
  const MixtureConfig& mixture = config_.mixture;
  const std::int64_t streams = config_.hyper.streams;
  const Needs shared = needs(rows);
  return {
      .residual = storage.aligned_rows(DType::f32, rows, config_.residual_width()),
      .delta = storage.aligned_rows(DType::f32, rows, config_.hidden),
      .injection = storage.packed(DType::f32, {rows, streams > 1 ? streams : 0}),
      .normed = storage.aligned_rows(dtype(), rows, config_.hidden),
      .router_logits =
          storage.aligned_rows(DType::f32, rows, mixture.experts + (mixture.shared_intermediate > 0 ? 1 : 0)),
      .expert_ids = storage.packed(DType::i32, {rows, config_.sparse_layers() * mixture.experts_per_token}),
      .expert_weights = storage.packed(DType::f32, {rows, mixture.experts_per_token}),
      .reversed_routes = storage.packed(
          DType::i32, {rows, fault_ == PlantedFault::route_order ? 2 * mixture.experts_per_token : 0}),
      .chosen_blocks = storage.packed(DType::i32, {rows, config_.indexed_layers() * config_.indexer.blocks}),
      .ngrams = storage.packed(dtype(), {rows, std::ssize(config_.ngrams.layers) * config_.ngrams.width}),
      .trace = storage.packed(DType::f32, {rows, 0}),
      .scratch_memory = storage.packed(DType::u8, {shared.scratch_bytes}),
      .fp8 = Fp8Scratch(storage, rows, shared.fp8_columns)};
}

void Decoder::look_up_ngrams(const TensorView& contexts, const TensorView& ngrams) const {
  for (const Layer& layer : layers_) {
    if (layer.ngrams) layer.ngrams->look_up(contexts, ngrams);
  }
}

void Decoder::embed(Executor& execute, const Batch& batch, const Activations& x) const {
  const bool spreads = config_.hyper.streams > 1;
  execute(Embedding{.ids = batch.ids, .table = embedding_, .out = spreads ? x.normed : x.residual});
  if (spreads) execute(HyperInject{.streams = streams_of(x), .y = x.normed});
}

TensorView Decoder::forward(Executor& execute, const Batch& batch, const ModelCache& state,
                            const Activations& room) const {
  const Activations all = room.first(batch.ids.shape[0]);
  // A layer's output joins the residual only in whatever comes next.
  std::optional<TensorView> delta;
  const auto trace = [&](std::int64_t index) {
    const std::int64_t width = config_.residual_width();
    if (index >= 0 && all.trace.elements() > 0)
      execute.copy(all.residual, all.trace.slice(1, index * width, width));
  };
  const auto next_columns = [](const TensorView& record, std::int64_t width, std::int64_t& used) {
    return record.slice(1, width * used++, width);
  };

  embed(execute, batch, all);
  std::int64_t sparse_layers = 0;
  std::int64_t attention_layers = 0;
  for (std::int64_t index = 0; index < config_.layers; ++index) {
    const Layer& layer = layers_[index];
    Activations x = all;
    if (config_.mixture.is_sparse(index))
      x.expert_ids = next_columns(all.expert_ids, config_.mixture.experts_per_token, sparse_layers);
    if (!config_.delta_net.layers.contains(index))
      x.chosen_blocks = next_columns(all.chosen_blocks, config_.indexer.blocks, attention_layers);

    if (layer.ngrams) {
      if (delta) execute(HyperInject{.streams = streams_of(x), .y = *delta, .injection = x.injection});
      trace(index - 1);
      layer.ngrams->apply(execute, batch, state, x);
      delta.reset();
    }
    layer.to_mixer->apply(execute, x, delta, layer.mixer->reads());
    if (!layer.ngrams) trace(index - 1);
    layer.mixer->apply(execute, batch, state, x);
    layer.to_feed_forward->apply(execute, x, x.delta, layer.feed_forward.reads());

    if (fault_ == PlantedFault::batch_rounding && index == config_.layers / 2 && x.delta.shape[0] > 1)
      x.delta.dtype = dtype();
    layer.feed_forward.apply(execute, x);
    delta = x.delta;
  }
  to_head_->apply(execute, all, delta, {.plain = true});
  trace(config_.layers - 1);
  return all.normed;
}

void Decoder::logits(Executor& execute, const TensorView& hidden, const TensorView& out,
                     const Activations& room) const {
  head_.apply(execute, hidden, out, room.fp8);
}

}  // namespace samebits
