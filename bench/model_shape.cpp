#include "bench/model_shape.hpp"

#include "samebits/indexer.hpp"

namespace samebits::bench {
namespace {

Json flash_options(const ModelShape& shape) {
  const std::vector<std::int64_t> kinds(shape.kinds.begin(), shape.kinds.begin() + shape.layers);
  if (shape.architecture == "deepseek_v4")
    return {{"compress_ratios", kinds}, {"intermediate_size", nullptr}};
  Json options;
  if (shape.architecture == "glm5_next") {
    for (const std::int64_t kind : kinds)
      options["layer_types"].push_back(kind == 1 ? "linear_attention" : "deepseek_sparse_attention");
    options["linear_attn_config"]["num_heads"] = shape.heads;
    return options;
  }
  options = {{"hybrid_layer_pattern", kinds}, {"swa_num_key_value_heads", 2 * shape.kv_heads}};
  for (std::int64_t layer = 0; layer < shape.layers; ++layer)
    options["moe_layer_freq"].push_back(shape.mixture.is_sparse(layer) ? 1 : 0);
  return options;
}

}  // namespace

Json ModelShape::config() const {
  Json config{{"model_type", architecture},
              {"num_hidden_layers", layers},
              {"vocab_size", vocabulary},
              {"hidden_size", hidden},
              {"intermediate_size", intermediate},
              {"num_attention_heads", heads},
              {"num_key_value_heads", kv_heads},
              {"head_dim", head_size},
              {"max_position_embeddings", rope.positions},
              {"rope_theta", rope.theta}};
  if (is_latent()) {
    config.update({{"q_lora_rank", latent.query_rank},
                   {"qk_nope_head_dim", latent.plain_size},
                   {"v_head_dim", head_size},
                   {"index_n_heads", latent.index_heads},
                   {"first_k_dense_replace", mixture.dense_layers.size()}});
  }
  if (!kinds.empty()) config.update(flash_options(*this));
  if (is_latent() || !kinds.empty()) {
    config.update({{"n_routed_experts", mixture.experts},
                   {"num_experts_per_tok", mixture.experts_per_token},
                   {"moe_intermediate_size", mixture.intermediate}});
    config.update(options);
    return config;
  }
  config["partial_rotary_factor"] = static_cast<double>(rope.rotary_size) / static_cast<double>(head_size);
  if (mixture.experts > 0) {
    config.update({{"num_experts", mixture.experts},
                   {"num_experts_per_tok", mixture.experts_per_token},
                   {"moe_intermediate_size", mixture.intermediate},
                   {"shared_expert_intermediate_size", mixture.shared_intermediate},
                   {"mlp_only_layers",
                    std::set<std::uint64_t>(mixture.dense_layers.begin(), mixture.dense_layers.end())},
                   {"norm_topk_prob", true}});
  }
  for (std::int64_t layer = 0; layer < layers; ++layer)
    config["layer_types"].push_back(delta_net.layers.contains(layer) ? "linear_attention" : "full_attention");
  if (is_hybrid())
    config.update(
        {{"linear_num_key_heads", delta_net.key_heads}, {"linear_num_value_heads", delta_net.value_heads}});
  if (hyper_rank > 0) {
    config.update({{"indexer_n_heads", kIndexHeads},
                   {"indexer_kv_heads", 1},
                   {"indexer_head_dim", kIndexHeadSize},
                   {"indexer_compress_ratio", kIndexBlockTokens},
                   {"indexer_budget", indexer_blocks * kIndexBlockTokens},
                   {"hc_lowrank", hyper_rank},
                   {"output_gate_type", "sigmoid"},
                   {"ple_embed_dim", ngrams.width},
                   {"eos_token_id", 0}});
  }
  for (const std::int64_t layer : ngrams.layers) config["ple_layer_ids"].push_back(layer + 1);
  config.update(options);
  return config;
}

}  // namespace samebits::bench
