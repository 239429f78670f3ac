#include "layers/ngram_embedding.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "layers/hyper_connection.hpp"
#include "samebits/hyper_connections.hpp"
#include "samebits/ngram.hpp"

namespace samebits {
namespace {

constexpr int kTokens = 3;  // The convolution's taps lie as far apart.

class NgramEmbedding final : public Step {
 public:
  NgramEmbedding(const Scope& module, const NgramConfig& config) : epsilon_(config.epsilon) {
    const WeightLoader& weights = module.weights;
    const Dims streams{module.sizes.streams, module.sizes.hidden};
    const std::int64_t width = streams.product();
    const auto norm = [&](const char* name) {
      return weights.vector(module.name(name), {width}, true).reshape(streams);
    };
    table_ = weights.ngram_table(
        {module.name("ple_embedding"), kTokens, config.heads, config.width / config.heads, config.end_token});
    key_value_ = weights.linear({{module.name("key_proj"), width}, {module.name("value_proj"), streams[1]}},
                                config.width);
    key_norm_ = norm("norm_key.weight");
    query_norm_ = norm("norm_query.weight");
    conv_norm_ = norm("norm_conv.weight");
    conv_ = weights.vector(module.name("conv1d.weight"), {width, 1, kConvTaps}).reshape({width, kConvTaps});

    Layout& layout = module.layout();
    history_ = layout.cache(module.name("history"), weights.dtype(), [width](const CacheShape& cache) {
      return conv_history_shape(cache.states, width, kTokens, cache.max_drafts);
    });
    embeddings_ = layout.columns(kLookedUp, module.prefix, weights.dtype(), config.width);
    injection_ = declare_injection(layout);
    Layout::Scratch scratch(layout);
    projected_ = scratch.take(weights.dtype(), key_value_.outputs());
    normed_ = scratch.take(weights.dtype(), width);
  }

  [[nodiscard]] LookUp look_up() const override {
    return [table = table_, own = embeddings_](const TensorView& contexts, const TensorView& looked_up) {
      table(contexts, looked_up.slice(1, own.first, own.count));
    };
  }

  void run(Forward& pass) const override {
    const TensorView streams = pass.streams();
    const std::int64_t count = streams.shape[1];
    const std::int64_t hidden = streams.shape[2];
    const TensorView projected = pass[projected_];
    if (pass.pending)
      pass.execute(HyperInject{.streams = streams, .y = *pass.pending, .injection = pass[injection_]});
    pass.joined();
    key_value_.apply(pass, pass[embeddings_], projected);
    pass.execute(NgramGate{.key = heads_of(projected, 0, count, hidden),
                           .value = projected.slice(1, count * hidden, hidden),
                           .streams = streams,
                           .key_norm = key_norm_,
                           .query_norm = query_norm_,
                           .conv_norm = conv_norm_,
                           .out = heads_of(pass[normed_], 0, count, hidden),
                           .epsilon = epsilon_});
    pass.execute(CausalConv{.x = pass[normed_],
                            .weight = conv_,
                            .qo_indptr = pass.batch.qo_indptr,
                            .positions = pass.batch.positions,
                            .states = pass.batch.states,
                            .history = pass[history_],
                            .out = pass.residual,
                            .dilation = kTokens,
                            .accumulate = true});
  }

 private:
  float epsilon_;
  NgramLookup table_;
  Linear key_value_;
  TensorView key_norm_;
  TensorView query_norm_;
  TensorView conv_norm_;
  TensorView conv_;
  CacheHandle history_;
  ColumnsHandle embeddings_;
  ColumnsHandle injection_;
  ScratchHandle projected_;
  ScratchHandle normed_;
};

bool is_within(const Json& value, std::int64_t least, std::int64_t most) {
  return value.is_number_integer() && value.get<double>() >= static_cast<double>(least) &&
         value.get<double>() <= static_cast<double>(most);
}

std::set<std::int64_t> take_layers(Config& config, std::int64_t layers) {
  const Json numbers = config.take("ple_layer_ids");
  const auto is_layer = [&](const Json& number) { return is_within(number, 1, layers); };
  if (!numbers.is_null() && (!numbers.is_array() || !std::all_of(numbers.begin(), numbers.end(), is_layer))) {
    config.refuse_option("ple_layer_ids", fmt::format("must be a list of layers from 1 to {}, not {}", layers,
                                                      brief(numbers)));
  }
  std::set<std::int64_t> found;
  for (const Json& number : numbers) found.insert(number.get<std::int64_t>() - 1);
  config.means("ngram_layers", found);
  return found;
}

std::int32_t take_end_token(Config& config, std::int64_t vocabulary) {
  const Json listed = config.take("eos_token_id");
  const Json& first = listed.is_array() && !listed.empty() ? listed.front() : listed;
  if (!is_within(first, 0, vocabulary - 1)) {
    config.refuse_option("eos_token_id",
                         fmt::format("must be a token for the n-gram embedding, not {}", brief(listed)));
  }
  config.means("eos_token_id", first);
  return first.get<std::int32_t>();
}

}  // namespace

NgramConfig NgramConfig::take(Config& config, const ModelSizes& sizes, float epsilon) {
  // The checkpoint's tensors hold what follows from these.
  config.drop({"ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "seed", "split_ngram_parts",
               "number_of_conv_states"});
  NgramConfig ngrams{.layers = take_layers(config, sizes.layers), .epsilon = epsilon};
  if (ngrams.layers.empty()) {
    config.drop({"ngram_size", "ple_conv_kernel_size", "heads_per_ngram", "ple_embed_dim"});
    return ngrams;
  }
  config.allow_only("ngram_size", kTokens);
  config.allow_only("ple_conv_kernel_size", kConvTaps);
  ngrams.heads =
      (kTokens - 1) * config.size_at_most("heads_per_ngram", NgramScheme::kMaxHeads / (kTokens - 1), 8);
  ngrams.width = config.size("ple_embed_dim", sizes.hidden);
  if (ngrams.width % ngrams.heads != 0)
    config.refuse_option("ple_embed_dim",
                         fmt::format("= {} is no multiple of the {} heads", ngrams.width, ngrams.heads));
  ngrams.end_token = take_end_token(config, sizes.vocabulary);
  return ngrams;
}

std::unique_ptr<Step> ngram_embedding(const Scope& module, const NgramConfig& config) {
  return std::make_unique<NgramEmbedding>(module, config);
}

}  // namespace samebits
