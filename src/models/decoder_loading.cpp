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
  const std::int64_t hidden = config_.hidden;
  const std::int64_t q_size = config_.heads * config_.head_size;
  const std::int64_t kv_size = config_.kv_heads * config_.head_size;
  WeightLoader loader(checkpoint_, weights_, slots_, options, config_.quantization);

  embedding_ = loader.embedding("model.embed_tokens", config_.vocabulary, hidden);
  for (std::int64_t index = 0; index < config_.layers; ++index) {
    const std::string prefix = fmt::format("model.layers.{}.", index);
    const std::string attention = prefix + "self_attn.";
    Layer& layer = layers_.emplace_back();
    layer.attention_norm = loader.norm(prefix + "input_layernorm", hidden);
    layer.qkv = loader.linear(
        {{attention + "q_proj", q_size}, {attention + "k_proj", kv_size}, {attention + "v_proj", kv_size}},
        hidden, config_.qkv_bias);
    if (config_.qk_norm) {
      layer.q_norm = loader.norm(attention + "q_norm", config_.head_size);
      layer.k_norm = loader.norm(attention + "k_norm", config_.head_size);
    }
    layer.attention_out = loader.linear({{attention + "o_proj", hidden}}, q_size, config_.attention_out_bias);
    layer.mlp_norm = loader.norm(prefix + "post_attention_layernorm", hidden);
    layer.feed_forward = FeedForward(loader, prefix + "mlp", config_, index);
    // Old checkpoints store these, though they follow from the config.
    loader.ignore(attention + "rotary_emb.inv_freq");
    checkpoint_.evict_all();
  }
  final_norm_ = loader.norm("model.norm", hidden);
  head_ = loader.head("lm_head", config_.tied_head);
  loader.finish();
}

}  // namespace samebits
