#include "bench/random_checkpoint.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <utility>

#include "core/parallel.hpp"
#include "engine/loaded_model.hpp"
#include "formats/fp8.hpp"
#include "harness/tensors.hpp"
#include "models/architecture.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/gemm/exl3/trellis.hpp"
#include "samebits/hyper_connections.hpp"
#include "samebits/indexer.hpp"
#include "samebits/latent_attention.hpp"
#include "samebits/token_indexer.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits::bench {
namespace {

constexpr float kPlainDeviation = 0.02F;
constexpr float kNormDeviation = 0.1F;
constexpr float kFp8Deviation = 120;  // Nothing passes 448.
constexpr float kResidualGain = 0.1F * kPlainDeviation;
// A pool repeats after this many values. It is prime, so no two rows of a table start alike.
constexpr std::int64_t kPeriod = 1'048'573;
constexpr std::int64_t kOffsetUnit = 16;
constexpr std::string_view kNgramTable = "ngram_embedding.shard_0";

// Those of i16 are uniformly random bits.
struct Values {
  DType dtype;
  float deviation = 0;
  float mean = 0;

  friend auto operator<=>(const Values&, const Values&) = default;
};

struct Wanted {
  std::string name;
  Dims shape;
};

// Lists a model's tensors by the values that they hold.
class Inventory {
 public:
  Inventory(const ModelShape& config, WeightFormat format) : config_(config), format_(format) {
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

  std::map<Values, std::vector<Wanted>> wanted;
  std::map<std::string, std::vector<std::int64_t>> integers;
  std::vector<std::string> markers;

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
    config_.delta_net.layers.contains(index) ? delta_net(prefix + "linear_attn.")
                                             : attention(prefix + "self_attn.");
    config_.mixture.is_sparse(index) ? mixture(prefix + "mlp.") : mlp(prefix + "mlp.", config_.intermediate);
  }

  void latent_attention(const std::string& prefix) {
    const auto [rank, plain_size, index_heads] = config_.latent;
    matrix(prefix + "q_a_proj", rank, config_.hidden, 1);
    norm(prefix + "q_a_layernorm", rank);
    matrix(prefix + "q_b_proj", config_.heads * (plain_size + kLatentRotarySize), rank, 1);
    matrix(prefix + "kv_a_proj_with_mqa", kLatentRowSize, config_.hidden, 1);
    norm(prefix + "kv_a_layernorm", kLatentSize);
    matrix(prefix + "kv_b_proj", config_.heads * (plain_size + config_.head_size), kLatentSize, 1);
    matrix(prefix + "o_proj", config_.hidden, config_.heads * config_.head_size, kResidualGain);
    matrix(prefix + "indexer.wq_b", index_heads * kTokenKeySize, rank, 1);
    matrix(prefix + "indexer.wk", kTokenKeySize, config_.hidden, 1);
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
    integers[embedding + "layer_multipliers"] = {0x1E3779B97F4B, 0x0F58476D1CE5, 0x14D049BB1331};
    std::int64_t rows = 0;
    for (std::int64_t head = 0; head < ModelShape::Ngrams::kHeads; ++head) {
      const std::int64_t size = 4 * config_.vocabulary / ModelShape::Ngrams::kHeads + 2 * head + 1;
      integers[embedding + "ngram_heads_offsets"].push_back(std::exchange(rows, rows + size));
      integers[embedding + "ngram_heads_vocab_sizes"].push_back(size);
    }
    // Several shards would overlap, and so fit the processor's cache.
    plain(embedding + std::string(kNgramTable), rows, ngrams.width / ModelShape::Ngrams::kHeads);
  }

  void mixture(const std::string& prefix) {
    const ModelShape::Mixture& mixture = config_.mixture;
    plain(prefix + "gate", mixture.experts, config_.hidden);
    for (std::int64_t expert = 0; expert < mixture.experts; ++expert) {
      const int bits = kExl3ExpertsBits + (format_ == WeightFormat::exl3_and_fp8 && expert % 2 == 1 ? 1 : 0);
      mlp(fmt::format("{}experts.{}.", prefix, expert), mixture.intermediate, bits);
    }
    if (config_.is_latent()) {
      add(prefix + "gate.e_score_correction_bias", {mixture.experts}, 1e-4F);
      return mlp(prefix + "shared_experts.", mixture.intermediate);
    }
    if (mixture.shared_intermediate == 0) return;
    mlp(prefix + "shared_expert.", mixture.shared_intermediate);
    plain(prefix + "shared_expert_gate", 1, config_.hidden);
  }

  void mlp(const std::string& prefix, std::int64_t width, int routed_bits = 0) {
    matrix(prefix + "gate_proj", width, config_.hidden, 1, routed_bits);
    matrix(prefix + "up_proj", width, config_.hidden, 1, routed_bits);
    matrix(prefix + "down_proj", config_.hidden, width, kResidualGain, routed_bits);
  }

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

  // In a quantized model, its outputs are `gain` times as large as its inputs.
  void matrix(const std::string& module, std::int64_t n, std::int64_t k, float gain, int routed_bits = 0) {
    if (format_ == WeightFormat::bf16) return plain(module, n, k);
    if (format_ == WeightFormat::exl3) return exl3(module, n, k, gain, kExl3Bits);
    if (format_ != WeightFormat::fp8 && routed_bits > 0) return exl3(module, n, k, gain, routed_bits);
    if (format_ == WeightFormat::exl3_experts) {
      return add(module + ".weight", {n, k}, gain / std::sqrt(static_cast<float>(k)));
    }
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

std::shared_ptr<void> allocate(std::int64_t bytes, [[maybe_unused]] Device destination) {
#if SAMEBITS_HAS_CUDA
  if (destination.is_cuda()) {
    void* data = nullptr;
    cuda_check(cudaMallocHost(&data, bytes), "allocating pinned memory");
    return {data, cudaFreeHost};
  }
#endif
  const auto owner = std::make_shared<Tensor>(DType::u8, Dims{bytes});
  return {owner, owner->view().data};
}

void fill_repeating(const TensorView& pool, const Values& values, std::int64_t period, std::uint64_t seed) {
  const TensorView start = pool.slice(0, 0, period);
  if (values.dtype == DType::i16) {
    std::generate_n(start.as<std::uint16_t>(), period, std::mt19937_64(seed));
  } else {
    contract::fill_random(start, seed, values.deviation, values.mean);
  }
  parallel_for(pool.elements() / period - 1, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) {
      std::memcpy(pool.as<std::byte>() + (i + 1) * start.span_bytes(), start.data, start.span_bytes());
    }
  });
}

}  // namespace

RandomCheckpoint::RandomCheckpoint(const ModelShape& config, WeightFormat format, std::uint64_t seed,
                                   Device destination) {
  const Inventory inventory(config, format);
  std::mt19937_64 random(seed);
  for (const auto& [values, list] : inventory.wanted) {
    std::int64_t largest = 0;
    for (const Wanted& one : list) largest = std::max(largest, one.shape.product());
    const std::int64_t period = std::min(kPeriod, 2 * largest + 1);
    const std::int64_t count = round_up(largest, period) + period;
    pools_.push_back(allocate(count * static_cast<std::int64_t>(size_of(values.dtype)), destination));
    const TensorView pool = TensorView::packed(pools_.back().get(), values.dtype, {count});
    fill_repeating(pool, values, period, random());
    for (const auto& [name, shape] : list) {
      const auto offset = static_cast<std::int64_t>(random() % period) / kOffsetUnit * kOffsetUnit;
      tensors_.emplace(name, pool.slice(0, offset, shape.product()).reshape(shape));
    }
  }
  static constexpr std::uint32_t kMarker = exl3::kMul1Multiplier;
  for (const std::string& name : inventory.markers) {
    tensors_.emplace(name, TensorView::packed(&kMarker, DType::i32, {}));
  }
  integers_ = inventory.integers;
  for (const auto& [name, values] : integers_) {
    tensors_.emplace(name, TensorView::packed(values.data(), DType::i64, {std::ssize(values)}));
  }
}

std::size_t RandomCheckpoint::device_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [name, tensor] : tensors_) {
    if (name.find(kNgramTable) == std::string::npos) bytes += tensor.span_bytes();
  }
  return bytes;
}

Model model_of(const ModelShape& config, const Model::Weights& tensors, const LoadOptions& options) {
  return Model(
      std::make_shared<LoadedModel>(read_model_config(config.config()), stored_in(tensors), options));
}

}  // namespace samebits::bench
