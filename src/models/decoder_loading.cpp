// How a decoder gets its weights.
#include <fmt/core.h>

#include <utility>

#include "core/refuse.hpp"
#include "models/decoder.hpp"
#include "models/weight_loader.hpp"

namespace samebits {

Decoder::Decoder(const std::filesystem::path& folder, const LoadOptions& options)
    : Decoder{read_decoder_config(folder), Checkpoint(folder), options} {}  // Braces: the config first.

Decoder::Decoder(DecoderConfig config, Checkpoint checkpoint, const LoadOptions& options)
    : config_(std::move(config)),
      checkpoint_(std::move(checkpoint)),
      weights_(options.device),
      fault_(options.fault) {
  if (fault_ == PlantedFault::route_order && config_.sparse_layers() == 0)
    refuse("the planted fault route_order needs a model with experts");
  load(options);
}

void Decoder::load(const LoadOptions& options) {
  WeightLoader loader(checkpoint_, weights_, slots_, options, config_.quantization);
  std::string root = "model.";
  if (config_.multimodal) {
    std::string other = "model.language_model.";
    if (checkpoint_.holds(other + "embed_tokens.weight")) std::swap(root, other);
    slots_.set_prefix_alias(other, root);  // A trainer may have loaded either class.
    for (const char* unused : {"model.visual.", "model.language_model.visual.", "mtp."})
      loader.ignore_all_under(unused);
  }

  embedding_ = loader.embedding(root + "embed_tokens", config_.vocabulary, config_.hidden);
  for (std::int64_t index = 0; index < config_.layers; ++index) {
    layers_.push_back(load_layer(loader, fmt::format("{}layers.{}.", root, index), index));
    checkpoint_.evict_all();
  }
  to_head_ = config_.hyper.streams > 1
                 ? load_hyper_connection(loader, root + "hyper_connection_mixer", config_, true)
                 : load_pre_norm(loader, root + "norm", config_);
  head_ = loader.head("lm_head", config_.tied_head);
  loader.finish();
}

Decoder::Layer Decoder::load_layer(WeightLoader& loader, const std::string& prefix,
                                   std::int64_t index) const {
  const auto connection = [&](const char* norm, const char* hyper) {
    return config_.hyper.streams > 1 ? load_hyper_connection(loader, prefix + hyper, config_, false)
                                     : load_pre_norm(loader, prefix + norm, config_);
  };
  Layer layer{.to_mixer = connection("input_layernorm", "attn_hyper_connection"),
              .mixer = config_.delta_net.layers.contains(index)
                           ? load_delta_net(loader, prefix + "linear_attn", config_, index)
                           : load_attention(loader, prefix + "self_attn", config_, index),
              .to_feed_forward = connection("post_attention_layernorm", "mlp_hyper_connection"),
              .feed_forward = FeedForward(loader, prefix + "mlp", config_, index)};
  if (config_.ngrams.layers.contains(index)) layer.ngrams.emplace(loader, prefix + "ple", config_, index);
  return layer;
}

}  // namespace samebits
