#include "models/ngram_embedding.hpp"

#include <iterator>

#include "models/connection.hpp"
#include "models/weight_loader.hpp"
#include "samebits/deltanet.hpp"
#include "samebits/ngram.hpp"

namespace samebits {

static_assert(NgramConfig::kTaps == kConvTaps);

NgramEmbedding::NgramEmbedding(WeightLoader& loader, const std::string& module, const DecoderConfig& config,
                               std::int64_t layer)
    : config_(config),
      layer_(layer),
      table_(load_ngram_table(loader, module + ".ple_embedding", config.ngrams)) {
  const std::int64_t width = config.residual_width();
  const auto norm = [&](const char* name) {
    return loader.norm(module + name, width, true).reshape({config.hyper.streams, config.hidden});
  };
  key_value_ = loader.linear({{module + ".key_proj", width}, {module + ".value_proj", config.hidden}},
                             config.ngrams.width);
  key_norm_ = norm(".norm_key");
  query_norm_ = norm(".norm_query");
  conv_norm_ = norm(".norm_conv");
  conv_ = loader.small(module + ".conv1d.weight", {width, 1, kConvTaps}).reshape({width, kConvTaps});
}

NgramEmbedding::Buffers NgramEmbedding::take_buffers(Scratch& scratch, DType dtype) const {
  return {.projected = scratch.take(dtype, config_.residual_width() + config_.hidden),
          .normed = scratch.take(dtype, config_.residual_width())};
}

Needs NgramEmbedding::needs(Scratch scratch, DType dtype) const {
  take_buffers(scratch, dtype);
  return Needs::of(scratch, {&key_value_});
}

TensorView NgramEmbedding::own_columns(const TensorView& ngrams) const {
  const NgramConfig& all = config_.ngrams;
  return ngrams.slice(1, std::distance(all.layers.begin(), all.layers.find(layer_)) * all.width, all.width);
}

void NgramEmbedding::apply(Executor& execute, const Batch& batch, const ModelCache& cache,
                           const Activations& x) const {
  Scratch scratch = x.scratch();
  const auto [projected, normed] = take_buffers(scratch, x.normed.dtype);
  const std::int64_t streams = config_.hyper.streams;
  key_value_.apply(execute, own_columns(x.ngrams), projected, x.fp8);
  execute(NgramGate{.key = heads_of(projected, 0, streams, config_.hidden),
                    .value = projected.slice(1, config_.residual_width(), config_.hidden),
                    .streams = streams_of(x),
                    .key_norm = key_norm_,
                    .query_norm = query_norm_,
                    .conv_norm = conv_norm_,
                    .out = heads_of(normed, 0, streams, config_.hidden),
                    .epsilon = config_.norm_epsilon});
  execute(CausalConv{.x = normed,
                     .weight = conv_,
                     .qo_indptr = batch.qo_indptr,
                     .positions = batch.positions,
                     .states = batch.states,
                     .history = cache.layers[layer_].ngram_history,
                     .out = x.residual,
                     .dilation = NgramConfig::kTokens,
                     .accumulate = true});
}

}  // namespace samebits
