#include "models/hybrid_config.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "samebits/hyper_connections.hpp"
#include "samebits/indexer.hpp"
#include "samebits/ngram.hpp"
#include "samebits/top_k.hpp"

namespace samebits {
namespace {

static_assert(IndexerConfig::kHeadSize == kIndexHeadSize && IndexerConfig::kBlockTokens == kIndexBlockTokens);

bool is_within(const Json& value, std::int64_t least, std::int64_t most) {
  return value.is_number_integer() && value.get<double>() >= static_cast<double>(least) &&
         value.get<double>() <= static_cast<double>(most);
}

std::set<std::int64_t> take_delta_layers(Config& config, std::int64_t layers,
                                         const std::vector<Json>& attention_names) {
  const std::int64_t interval = config.size("full_attention_interval", 4);
  const Json kinds = config.take("layer_types");
  if (!kinds.is_null() && (!kinds.is_array() || std::ssize(kinds) != layers))
    config.refuse_option("layer_types", fmt::format("must list {} layers, not {}", layers, brief(kinds)));
  std::set<std::int64_t> found;
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    if (kinds.is_null() ? (layer + 1) % interval != 0 : kinds[layer] == "linear_attention") {
      found.insert(layer);
    } else if (!kinds.is_null() && std::ranges::count(attention_names, kinds[layer]) == 0) {
      config.refuse_option("layer_types", fmt::format("has {}, which is not supported", brief(kinds[layer])));
    }
  }
  return found;
}

std::set<std::int64_t> take_ngram_layers(Config& config, std::int64_t layers) {
  const Json numbers = config.take("ple_layer_ids");
  const auto is_layer = [&](const Json& number) { return is_within(number, 1, layers); };
  if (!numbers.is_null() && (!numbers.is_array() || !std::all_of(numbers.begin(), numbers.end(), is_layer))) {
    config.refuse_option("ple_layer_ids", fmt::format("must be a list of layers from 1 to {}, not {}", layers,
                                                      brief(numbers)));
  }
  std::set<std::int64_t> found;
  for (const Json& number : numbers) found.insert(number.get<std::int64_t>() - 1);
  return found;
}

std::int64_t take_end_token(Config& config, std::int64_t vocabulary) {
  const Json listed = config.take("eos_token_id");
  const Json& first = listed.is_array() && !listed.empty() ? listed.front() : listed;
  if (!is_within(first, 0, vocabulary - 1)) {
    config.refuse_option("eos_token_id",
                         fmt::format("must be a token for the n-gram embedding, not {}", brief(listed)));
  }
  return first.get<std::int64_t>();
}

}  // namespace

void take_hybrid_layers(Config& config, DecoderConfig& decoder, const std::vector<Json>& attention_names) {
  DeltaNetConfig& net = decoder.delta_net;
  net.layers = take_delta_layers(config, decoder.layers, attention_names);
  net.key_heads = config.size("linear_num_key_heads", 16);
  net.value_heads = config.size("linear_num_value_heads", 32);
  if (net.value_heads % net.key_heads != 0) {
    config.refuse_option("linear_num_key_heads", fmt::format("= {} does not divide the {} value heads",
                                                             net.key_heads, net.value_heads));
  }
  config.allow_only("linear_key_head_dim", DeltaNetConfig::kHeadSize);
  config.allow_only("linear_value_head_dim", DeltaNetConfig::kHeadSize);
  config.allow_only("linear_conv_kernel_dim", DeltaNetConfig::kTaps);
  config.allow_only("attn_output_gate", true);
  config.drop({"mtp*"});  // The draft layer is not loaded.
  decoder.attention_gate = decoder.norms_add_one = true;
}

void take_indexer(Config& config, DecoderConfig& decoder) {
  constexpr std::int64_t kBlock = IndexerConfig::kBlockTokens;
  config.require("indexer_n_heads", kIndexHeads);
  config.require("indexer_kv_heads", 1);
  config.require("indexer_head_dim", IndexerConfig::kHeadSize);
  config.require("indexer_compress_ratio", kBlock);
  const std::int64_t budget = config.size_at_most("indexer_budget", TopK::kMaxChosen * kBlock);
  if (budget % kBlock != 0)
    config.refuse_option("indexer_budget", fmt::format("must be a multiple of {}, not {}", kBlock, budget));
  if (decoder.rope.rotary_size > IndexerConfig::kHeadSize) {
    config.refuse_option("partial_rotary_factor", fmt::format("rotates {} values, but an index head has {}",
                                                              decoder.rope.rotary_size, kIndexHeadSize));
  }
  decoder.indexer = {.heads = kIndexHeads, .blocks = budget / kBlock};
}

void take_hyper_connections(Config& config, DecoderConfig& decoder) {
  config.allow_only("hc_count", kHyperStreams);
  if (decoder.hidden % 8 != 0)
    config.refuse_option("hidden_size", fmt::format("must be a multiple of 8, not {}", decoder.hidden));
  decoder.hyper = {.streams = kHyperStreams, .rank = config.size("hc_lowrank", 320)};
}

void take_ngrams(Config& config, DecoderConfig& decoder) {
  // The checkpoint's tensors hold what follows from these.
  config.drop({"ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "seed", "split_ngram_parts",
               "number_of_conv_states"});
  NgramConfig& ngrams = decoder.ngrams;
  ngrams.layers = take_ngram_layers(config, decoder.layers);
  if (ngrams.layers.empty())
    return config.drop({"ngram_size", "ple_conv_kernel_size", "heads_per_ngram", "ple_embed_dim"});
  config.allow_only("ngram_size", NgramConfig::kTokens);
  config.allow_only("ple_conv_kernel_size", NgramConfig::kTaps);
  constexpr std::int64_t kMostHeads = NgramScheme::kMaxHeads / (NgramConfig::kTokens - 1);
  ngrams.heads_per_ngram =
      config.has("heads_per_ngram") ? config.size_at_most("heads_per_ngram", kMostHeads) : 8;
  ngrams.width = config.size("ple_embed_dim", decoder.hidden);
  if (ngrams.width % ngrams.heads() != 0) {
    config.refuse_option("ple_embed_dim",
                         fmt::format("= {} is no multiple of the {} heads", ngrams.width, ngrams.heads()));
  }
  ngrams.end_token = take_end_token(config, decoder.vocabulary);
}

}  // namespace samebits
