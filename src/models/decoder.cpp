#include "models/decoder.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "models/weight_loader.hpp"
#include "samebits/activation.hpp"
#include "samebits/attention.hpp"
#include "samebits/embedding.hpp"
#include "samebits/norm.hpp"
#include "samebits/rope.hpp"

namespace samebits {

Activations Activations::first(std::int64_t rows) const {
  const auto cut = [rows](const TensorView& buffer) { return buffer.slice(0, 0, rows); };
  return {cut(residual), cut(delta), cut(normed), cut(qkv), cut(attended), cut(gate_up), fp8};
}

Decoder::Decoder(const std::filesystem::path& folder, const LoadOptions& options)
    : config_(read_decoder_config(folder)), checkpoint_(folder), weights_(options.device) {
  load(options);
}

void Decoder::load(const LoadOptions& options) {
  const std::int64_t hidden = config_.hidden;
  const std::int64_t q_size = config_.heads * config_.head_size;
  const std::int64_t kv_size = config_.kv_heads * config_.head_size;
  WeightLoader loader(checkpoint_, weights_, options, config_.quantization);

  embedding_ = loader.embedding("model.embed_tokens", config_.vocabulary, hidden);
  for (std::int64_t index = 0; index < config_.layers; ++index) {
    const std::string prefix = fmt::format("model.layers.{}.", index);
    const std::string attention = prefix + "self_attn.";
    const std::string mlp = prefix + "mlp.";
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
    layer.gate_up =
        loader.linear({{mlp + "gate_proj", config_.intermediate}, {mlp + "up_proj", config_.intermediate}},
                      hidden, config_.mlp_bias);
    layer.down = loader.linear({{mlp + "down_proj", hidden}}, config_.intermediate, config_.mlp_bias);
    // Old checkpoints store these, though they follow from the config.
    checkpoint_.take_if_present(attention + "rotary_emb.inv_freq");
  }
  final_norm_ = loader.norm("model.norm", hidden);
  head_ = loader.head("lm_head", config_.tied_head);
  loader.finish();
}

bool Decoder::has_fp8_weights() const {
  return head_.has_fp8() || std::ranges::any_of(layers_, [](const Layer& layer) {
           return layer.qkv.has_fp8() || layer.attention_out.has_fp8() || layer.gate_up.has_fp8() ||
                  layer.down.has_fp8();
         });
}

Activations Decoder::make_activations(Storage& storage, std::int64_t rows) const {
  const std::int64_t q_size = config_.heads * config_.head_size;
  return {.residual = storage.aligned_rows(DType::f32, rows, config_.hidden),
          .delta = storage.aligned_rows(DType::f32, rows, config_.hidden),
          .normed = storage.aligned_rows(dtype(), rows, config_.hidden),
          .qkv = storage.packed(dtype(), {rows, config_.heads + 2 * config_.kv_heads, config_.head_size}),
          .attended = storage.packed(dtype(), {rows, config_.heads, config_.head_size}),
          .gate_up = storage.aligned_rows(dtype(), rows, 2 * config_.intermediate),
          .fp8 = Fp8Scratch(storage, rows, std::max({config_.hidden, q_size, config_.intermediate}))};
}

TensorView Decoder::forward(Executor& execute, const Batch& batch, const AttentionState& state,
                            const Activations& room) const {
  const Activations x = room.first(batch.ids.shape[0]);
  std::optional<TensorView> delta;
  const auto add_and_norm = [&](const TensorView& weight) {
    execute(RmsNorm{
        .x = x.residual, .weight = weight, .out = x.normed, .delta = delta, .epsilon = config_.norm_epsilon});
    delta = x.delta;
  };

  execute(Embedding{.ids = batch.ids, .table = embedding_, .out = x.residual});
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    add_and_norm(layers_[index].attention_norm);
    attend(execute, index, batch, state, x);
    add_and_norm(layers_[index].mlp_norm);
    feed_forward(execute, layers_[index], x);
  }
  add_and_norm(final_norm_);
  return x.normed;
}

void Decoder::attend(Executor& execute, std::size_t index, const Batch& batch, const AttentionState& state,
                     const Activations& x) const {
  const Layer& layer = layers_[index];
  const auto& [k_cache, v_cache] = state.layers[index];
  const auto flat = [](const TensorView& heads) {
    return heads.reshape({heads.shape[0], heads.shape[1] * heads.shape[2]});
  };
  const auto norm_in_place = [&](const TensorView& heads, const TensorView& weight) {
    execute(RmsNorm{.x = heads, .weight = weight, .out = heads, .epsilon = config_.norm_epsilon});
  };
  const TensorView q = x.qkv.slice(1, 0, config_.heads);
  const TensorView k = x.qkv.slice(1, config_.heads, config_.kv_heads);
  const TensorView v = x.qkv.slice(1, config_.heads + config_.kv_heads, config_.kv_heads);

  layer.qkv.apply(execute, x.normed, flat(x.qkv), x.fp8);
  if (layer.q_norm) norm_in_place(q, *layer.q_norm);
  if (layer.k_norm) norm_in_place(k, *layer.k_norm);
  execute(
      Rope{.q = q, .k = k, .positions = batch.positions, .table = state.rope_table, .q_out = q, .k_out = k});
  execute(CacheWrite{.k = k, .v = v, .slots = batch.slots, .k_cache = k_cache, .v_cache = v_cache});
  execute(PagedAttention{.q = q,
                         .k_cache = k_cache,
                         .v_cache = v_cache,
                         .qo_indptr = batch.qo_indptr,
                         .kv_indptr = batch.kv_indptr,
                         .kv_indices = batch.kv_indices,
                         .kv_last_page_len = batch.kv_last_page_len,
                         .out = x.attended,
                         .max_kv_length = batch.max_kv_length});
  layer.attention_out.apply(execute, flat(x.attended), x.delta, x.fp8);
}

void Decoder::feed_forward(Executor& execute, const Layer& layer, const Activations& x) const {
  const TensorView gate = x.gate_up.slice(1, 0, config_.intermediate);
  const TensorView up = x.gate_up.slice(1, config_.intermediate, config_.intermediate);
  layer.gate_up.apply(execute, x.normed, x.gate_up, x.fp8);
  execute(SwiGlu{.gate = gate, .up = up, .out = gate});
  layer.down.apply(execute, gate, x.delta, x.fp8);
}

void Decoder::logits(Executor& execute, const TensorView& hidden, const TensorView& out,
                     const Activations& room) const {
  head_.apply(execute, hidden, out, room.fp8);
}

}  // namespace samebits
