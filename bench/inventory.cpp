#include "bench/inventory.hpp"

#include <fmt/core.h>

#include <cmath>
#include <random>
#include <utility>

#include "formats/fp8.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "samebits/hyper_connections.hpp"
#include "samebits/indexer.hpp"
#include "samebits/latent_attention.hpp"
#include "samebits/token_indexer.hpp"

namespace samebits::bench {
namespace {

constexpr float kPlainDeviation = 0.02F;
constexpr float kNormDeviation = 0.1F;
constexpr float kFp8Deviation = 120;  // Nothing passes 448.
constexpr float kResidualGain = 0.1F * kPlainDeviation;

class Lister : public Inventory {
 public:
  Lister(const ModelShape& config, WeightFormat format) : config_(config), format_(format) {
    if (is("deepseek_v4")) {
      deepseek_v4();
      return;
    }
    plain("model.embed_tokens", config.vocabulary, config.hidden);
    for (std::int64_t index = 0; index < config.layers; ++index) layer(index);
    has_streams() ? hyper_connection("model.hyper_connection_mixer.", false)
                  : norm("model.norm", config.hidden);
    if (format == WeightFormat::exl3) {
      exl3("lm_head", config.vocabulary, config.hidden, 1, kExl3HeadBits);
    } else if (!config.options.value("tie_word_embeddings", false)) {
      plain("lm_head", config.vocabulary, config.hidden);
    }
  }

 private:
  void layer(std::int64_t index) {
    const std::string prefix = fmt::format("model.layers.{}.", index);
    if (config_.ngrams.layers.contains(index)) ngram_embedding(prefix + "ple.");
    if (has_streams()) {
      hyper_connection(prefix + "attn_hyper_connection.", true);
      hyper_connection(prefix + "mlp_hyper_connection.", true);
    } else {
      norm(prefix + "input_layernorm", config_.hidden);
      norm(prefix + "post_attention_layernorm", config_.hidden);
    }
    if (is("glm5_next")) {
      for (const char* name : {"hc_attn", "hc_ffn"}) manifold(prefix + name);
      config_.kinds[index] == 1 ? channel_delta_net(prefix + "self_attn.") : attention(prefix + "self_attn.");
    } else if (is("mimo_v2_flash")) {
      window_attention(prefix + "self_attn.", config_.kinds[index] == 1);
    } else {
      config_.delta_net.layers.contains(index) ? delta_net(prefix + "linear_attn.")
                                               : attention(prefix + "self_attn.");
    }
    config_.mixture.is_sparse(index) ? mixture(prefix + "mlp.") : mlp(prefix + "mlp.", config_.intermediate);
  }

  void latent_attention(const std::string& prefix) {
    const auto [rank, plain_size, index_heads] = config_.latent;
    const bool pools = is("glm5_next");
    const std::int64_t rotary_size = pools ? 0 : kLatentRotarySize;
    matrix(prefix + "q_a_proj", rank, config_.hidden, 1);
    norm(prefix + "q_a_layernorm", rank);
    matrix(prefix + "q_b_proj", config_.heads * (plain_size + rotary_size), rank, 1);
    matrix(prefix + "kv_a_proj_with_mqa", kLatentSize + rotary_size, config_.hidden, 1);
    norm(prefix + "kv_a_layernorm", kLatentSize);
    matrix(prefix + "kv_b_proj", config_.heads * (plain_size + config_.head_size), kLatentSize, 1);
    matrix(prefix + "o_proj", config_.hidden, config_.heads * config_.head_size, kResidualGain);
    if (pools) {
      unquantized(prefix + "indexer.wq_b", index_heads * kTokenKeySize, rank, 1);
      unquantized(prefix + "indexer.wk", kTokenKeySize, config_.hidden, 1);
      add(prefix + "indexer.index_kpool_compress_gate", {kTokenKeySize, config_.hidden}, kPlainDeviation);
      add(prefix + "indexer.index_kpool_compress_ape", {kIndexBlockTokens, kTokenKeySize}, 1);
    } else {
      matrix(prefix + "indexer.wq_b", index_heads * kTokenKeySize, rank, 1);
      matrix(prefix + "indexer.wk", kTokenKeySize, config_.hidden, 1);
    }
    plain(prefix + "indexer.weights_proj", index_heads, config_.hidden);
    norm(prefix + "indexer.k_norm", kTokenKeySize);
    add(prefix + "indexer.k_norm.bias", {kTokenKeySize}, kNormDeviation);
  }

  void attention(const std::string& prefix) {
    if (config_.is_latent()) return latent_attention(prefix);
    const std::int64_t q_size = config_.heads * config_.head_size;
    norm(prefix + "q_norm", config_.head_size);
    norm(prefix + "k_norm", config_.head_size);
    matrix(prefix + "q_proj", config_.is_hybrid() ? 2 * q_size : q_size, config_.hidden, 1);
    matrix(prefix + "k_proj", config_.kv_heads * config_.head_size, config_.hidden, 1);
    matrix(prefix + "v_proj", config_.kv_heads * config_.head_size, config_.hidden, 1);
    matrix(prefix + "o_proj", config_.hidden, q_size, kResidualGain);
    if (config_.indexer_blocks == 0) return;
    plain(prefix + "indexer.index_qk_proj", (std::int64_t{kIndexHeads} + 1) * kIndexHeadSize, config_.hidden);
    norm(prefix + "indexer.q_layernorm", kIndexHeadSize);
    norm(prefix + "indexer.k_layernorm", kIndexHeadSize);
  }

  void delta_net(const std::string& prefix) {
    const ModelShape::DeltaNet& net = config_.delta_net;
    const std::int64_t value_size = net.value_heads * kDeltaHeadSize;
    const std::int64_t channels = 2 * net.key_heads * kDeltaHeadSize + value_size;
    matrix(prefix + "in_proj_qkv", channels, config_.hidden, 1);
    matrix(prefix + "in_proj_z", value_size, config_.hidden, 1);
    plain(prefix + "in_proj_a", net.value_heads, config_.hidden);
    plain(prefix + "in_proj_b", net.value_heads, config_.hidden);
    // Neighbouring tokens read much the same from the state, which would draw their routes together.
    matrix(prefix + "out_proj", config_.hidden, value_size, kResidualGain / 4);
    add(prefix + "conv1d.weight", {channels, 1, kConvTaps}, 0.5F);
    // States then last for tens of tokens to thousands.
    add(prefix + "A_log", {net.value_heads}, 1, -2);
    add(prefix + "dt_bias", {net.value_heads}, 1, -3);
    add(prefix + "norm.weight", {kDeltaHeadSize}, kNormDeviation, 1);
  }

  void window_attention(const std::string& prefix, bool has_window) {
    constexpr std::int64_t kValueSize = 128;
    const std::int64_t kv_heads = config_.kv_heads * (has_window ? 2 : 1);
    matrix(prefix + "q_proj", config_.heads * config_.head_size, config_.hidden, 1);
    matrix(prefix + "k_proj", kv_heads * config_.head_size, config_.hidden, 1);
    matrix(prefix + "v_proj", kv_heads * kValueSize, config_.hidden, 1);
    unquantized(prefix + "o_proj", config_.hidden, config_.heads * kValueSize, kResidualGain);
    if (has_window) add(prefix + "attention_sink_bias", {config_.heads}, 1);
  }

  void channel_delta_net(const std::string& prefix) {
    const std::int64_t width = config_.heads * kDeltaHeadSize;
    for (const char* name : {"q", "k", "v"}) {
      unquantized(prefix + name + "_proj", width, config_.hidden, 1);
      add(prefix + name + "_conv1d.weight", {width, 1, kConvTaps}, 0.5F);
    }
    for (const char* name : {"f", "g"}) {
      unquantized(prefix + name + "_a_proj", kDeltaHeadSize, config_.hidden, 1);
      unquantized(prefix + name + "_b_proj", width, kDeltaHeadSize, 1);
    }
    plain(prefix + "b_proj", config_.heads, config_.hidden);
    unquantized(prefix + "o_proj", config_.hidden, width, kResidualGain / 4);
    add(prefix + "A_log", {config_.heads}, kNormDeviation);
    add(prefix + "dt_bias", {width}, 1, -5);
    norm(prefix + "o_norm", kDeltaHeadSize);
  }

  void deepseek_v4() {
    for (const char* name : {"embed", "head"}) plain(name, config_.vocabulary, config_.hidden);
    for (std::int64_t index = 0; index < config_.layers; ++index) {
      const std::string prefix = fmt::format("layers.{}.", index);
      for (const char* name : {"attn", "ffn"}) {
        manifold(prefix + "hc_" + name);
        norm(prefix + name + "_norm", config_.hidden);
      }
      compressed_attention(prefix + "attn.", config_.kinds[index]);
      mixture(prefix + "ffn.");
      index < config_.options["num_hash_layers"] ? hash_table(prefix + "ffn.gate.tid2eid")
                                                 : router_bias(prefix + "ffn.gate.bias");
    }
    manifold("hc_head", true);
    norm("norm", config_.hidden);
  }

  void compressed_attention(const std::string& prefix, std::int64_t ratio) {
    const std::int64_t rank = config_.options["q_lora_rank"];
    const std::int64_t groups = config_.options["o_groups"];
    const std::int64_t group_rank = config_.options["o_lora_rank"];
    const std::int64_t index_heads = config_.options["index_n_heads"];
    const std::int64_t size = config_.head_size;
    matrix(prefix + "wq_a", rank, config_.hidden, 1);
    norm(prefix + "q_norm", rank);
    matrix(prefix + "wq_b", config_.heads * size, rank, 1);
    matrix(prefix + "wkv", size, config_.hidden, 1);
    norm(prefix + "kv_norm", size);
    add(prefix + "attn_sink", {config_.heads}, 1);
    matrix(prefix + "wo_a", groups * group_rank, config_.heads / groups * size, 1);
    matrix(prefix + "wo_b", config_.hidden, groups * group_rank, kResidualGain);
    if (ratio > 0) compressor(prefix + "compressor.", ratio, size);
    if (ratio != kIndexBlockTokens) return;
    compressor(prefix + "indexer.compressor.", ratio, kTokenKeySize);
    matrix(prefix + "indexer.wq_b", index_heads * kTokenKeySize, rank, 1);
    plain(prefix + "indexer.weights_proj", index_heads, config_.hidden);
  }

  void compressor(const std::string& prefix, std::int64_t ratio, std::int64_t width) {
    const std::int64_t channels = ratio == kIndexBlockTokens ? 2 * width : width;
    for (const char* name : {"wkv", "wgate"}) plain(prefix + name, channels, config_.hidden);
    add(prefix + "ape", {ratio, channels}, 1);
    norm(prefix + "norm", width);
  }

  void hash_table(const std::string& name) {
    const std::int64_t experts = config_.mixture.experts;
    const std::int64_t routes = config_.mixture.experts_per_token;
    Integers& table = integers[name] = {{config_.vocabulary, routes}};
    std::mt19937 random(integers.size());
    for (std::int64_t token = 0; token < config_.vocabulary; ++token) {
      const auto first = static_cast<std::int64_t>(random());
      for (std::int64_t route = 0; route < routes; ++route) table.values.push_back((first + route) % experts);
    }
  }

  void manifold(const std::string& stem, bool is_last = false) {
    const std::int64_t logits = kHyperStreams * (is_last ? 1 : kHyperStreams + 2);
    add(stem + "_fn", {logits, streams_width()}, kPlainDeviation);
    add(stem + "_base", {logits}, kNormDeviation);
    add(stem + "_scale", {is_last ? 1 : 3}, kNormDeviation);
  }

  void hyper_connection(const std::string& prefix, bool injects) {
    norm(prefix + "hc_norm", streams_width());
    plain(prefix + "input_mix_weight_down", config_.hyper_rank, streams_width());
    plain(prefix + "input_mix_weight_up", streams_width(), config_.hyper_rank);
    if (injects) plain(prefix + "block_inject_weight", kHyperStreams, streams_width());
  }

  void ngram_embedding(const std::string& prefix) {
    const ModelShape::Ngrams& ngrams = config_.ngrams;
    matrix(prefix + "key_proj", streams_width(), ngrams.width, 1);
    matrix(prefix + "value_proj", config_.hidden, ngrams.width, kResidualGain / kPlainDeviation);
    for (const char* name : {"norm_key", "norm_query", "norm_conv"}) norm(prefix + name, streams_width());
    add(prefix + "conv1d.weight", {streams_width(), 1, kConvTaps}, kResidualGain);

    const std::string embedding = prefix + "ple_embedding.";
    integers[embedding + "layer_multipliers"] = {{3}, {0x1E3779B97F4B, 0x0F58476D1CE5, 0x14D049BB1331}};
    Integers& offsets = integers[embedding + "ngram_heads_offsets"] = {{ModelShape::Ngrams::kHeads}};
    Integers& sizes = integers[embedding + "ngram_heads_vocab_sizes"] = offsets;
    std::int64_t rows = 0;
    for (std::int64_t head = 0; head < ModelShape::Ngrams::kHeads; ++head) {
      const std::int64_t size = 4 * config_.vocabulary / ModelShape::Ngrams::kHeads + 2 * head + 1;
      offsets.values.push_back(std::exchange(rows, rows + size));
      sizes.values.push_back(size);
    }
    // Several shards would overlap, and so fit the processor's cache.
    plain(embedding + std::string(kNgramTable), rows, ngrams.width / ModelShape::Ngrams::kHeads);
  }

  void mixture(const std::string& prefix) {
    const ModelShape::Mixture& mixture = config_.mixture;
    plain(prefix + "gate", mixture.experts, config_.hidden);
    for (std::int64_t expert = 0; expert < mixture.experts; ++expert) {
      const int bits = kExl3ExpertsBits + (format_ == WeightFormat::mixed_and_fp8 && expert % 2 == 1 ? 1 : 0);
      mlp(fmt::format("{}experts.{}.", prefix, expert), mixture.intermediate, bits);
    }
    if (config_.is_latent() || is("mimo_v2_flash")) router_bias(prefix + "gate.e_score_correction_bias");
    if (config_.is_latent() || is("deepseek_v4"))
      return mlp(prefix + "shared_experts.", mixture.intermediate);
    if (mixture.shared_intermediate == 0) return;
    mlp(prefix + "shared_expert.", mixture.shared_intermediate);
    plain(prefix + "shared_expert_gate", 1, config_.hidden);
  }

  void router_bias(const std::string& name) { add(name, {config_.mixture.experts}, 1e-4F); }

  void mlp(const std::string& prefix, std::int64_t width, int routed_bits = 0) {
    const auto [gate, up, down] = is("deepseek_v4") ? ProjectionNames{"w1", "w3", "w2"} : kUsualProjections;
    matrix(prefix + std::string(gate), width, config_.hidden, 1, routed_bits);
    matrix(prefix + std::string(up), width, config_.hidden, 1, routed_bits);
    matrix(prefix + std::string(down), config_.hidden, width, kResidualGain, routed_bits);
  }

  [[nodiscard]] bool is(std::string_view architecture) const { return config_.architecture == architecture; }
  [[nodiscard]] bool has_streams() const { return config_.hyper_rank > 0; }
  [[nodiscard]] std::int64_t streams_width() const { return kHyperStreams * config_.hidden; }

  void add(const std::string& name, const Dims& shape, float deviation, float mean = 0) {
    wanted[{DType::bf16, deviation, mean}].push_back({name, shape});
  }

  void norm(const std::string& module, std::int64_t size) {
    add(module + ".weight", {size}, kNormDeviation, config_.is_hybrid() ? 0 : 1);
  }

  void plain(const std::string& module, std::int64_t n, std::int64_t k) {
    add(module + ".weight", {n, k}, kPlainDeviation);
  }

  // Its outputs are `gain` times as large as its inputs.
  void unquantized(const std::string& module, std::int64_t n, std::int64_t k, float gain) {
    add(module + ".weight", {n, k}, gain / std::sqrt(static_cast<float>(k)));
  }

  // The same, if the model is quantized.
  void matrix(const std::string& module, std::int64_t n, std::int64_t k, float gain, int routed_bits = 0) {
    if (format_ == WeightFormat::bf16) return plain(module, n, k);
    if (format_ == WeightFormat::exl3) return exl3(module, n, k, gain, kExl3Bits);
    if (format_ != WeightFormat::fp8 && routed_bits > 0) return exl3(module, n, k, gain, routed_bits);
    if (format_ == WeightFormat::exl3_experts) return unquantized(module, n, k, gain);
    const float scale = gain / kFp8Deviation / std::sqrt(static_cast<float>(k));
    wanted[{DType::e4m3, kFp8Deviation}].push_back({module + ".weight", {n, k}});
    wanted[{DType::f32, scale / 10, scale}].push_back(
        {module + ".weight_scale_inv", fp8_scale_shape({n, k})});
  }

  void exl3(const std::string& module, std::int64_t n, std::int64_t k, float gain, std::int64_t bits) {
    constexpr std::int64_t kTile = exl3::kTileSize;
    wanted[{DType::i16}].push_back({module + ".trellis", {k / kTile, n / kTile, kTile * bits}});
    wanted[{DType::f16, 1 / std::sqrt(static_cast<float>(k))}].push_back({module + ".suh", {k}});
    // With uneven outputs, a head would choose the same few tokens for every request.
    wanted[{DType::f16, gain / 100, gain}].push_back({module + ".svh", {n}});
    markers.push_back(module + ".mul1");
  }

  const ModelShape& config_;
  WeightFormat format_;
};

}  // namespace

Inventory inventory_of(const ModelShape& config, WeightFormat format) { return Lister(config, format); }

}  // namespace samebits::bench
