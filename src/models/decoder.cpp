#include "models/decoder.hpp"

#include <algorithm>

#include "samebits/attention.hpp"
#include "samebits/embedding.hpp"
#include "samebits/norm.hpp"
#include "samebits/rope.hpp"

namespace samebits {

bool Decoder::has_fp8_weights() const {
  return head_.has_fp8() || std::ranges::any_of(layers_, [](const Layer& layer) {
           return layer.qkv.has_fp8() || layer.attention_out.has_fp8() || layer.feed_forward.has_fp8();
         });
}

Activations Decoder::make_activations(Storage& storage, std::int64_t rows) const {
  const std::int64_t q_size = config_.heads * config_.head_size;
  const MixtureConfig& mixture = config_.mixture;
  const bool shares = mixture.shared_intermediate > 0;
  std::int64_t mlp_width = 0;
  for (const Layer& layer : layers_) mlp_width = std::max(mlp_width, layer.feed_forward.mlp_width());
  return {
      .residual = storage.aligned_rows(DType::f32, rows, config_.hidden),
      .delta = storage.aligned_rows(DType::f32, rows, config_.hidden),
      .normed = storage.aligned_rows(dtype(), rows, config_.hidden),
      .qkv = storage.packed(dtype(), {rows, config_.heads + 2 * config_.kv_heads, config_.head_size}),
      .attended = storage.packed(dtype(), {rows, config_.heads, config_.head_size}),
      .gate_up = storage.aligned_rows(dtype(), rows, 2 * mlp_width),
      .router_logits = storage.aligned_rows(DType::f32, rows, mixture.experts + (shares ? 1 : 0)),
      .expert_ids = storage.packed(DType::i32, {rows, config_.sparse_layers() * mixture.experts_per_token}),
      .expert_weights = storage.packed(DType::f32, {rows, mixture.experts_per_token}),
      .shared = storage.aligned_rows(DType::f32, rows, shares ? config_.hidden : 0),
      .reversed_routes = storage.packed(
          DType::i32, {rows, fault_ == PlantedFault::route_order ? 2 * mixture.experts_per_token : 0}),
      .trace = storage.packed(DType::f32, {rows, 0}),
      .fp8 = Fp8Scratch(storage, rows, std::max({config_.hidden, q_size, mlp_width}))};
}

TensorView Decoder::forward(Executor& execute, const Batch& batch, const AttentionState& state,
                            const Activations& room) const {
  const Activations all = room.first(batch.ids.shape[0]);
  const std::int64_t routes = config_.mixture.experts_per_token;
  std::optional<TensorView> delta;
  const auto add_and_norm = [&](const TensorView& weight) {
    execute(RmsNorm{.x = all.residual,
                    .weight = weight,
                    .out = all.normed,
                    .delta = delta,
                    .epsilon = config_.norm_epsilon});
  };

  execute(Embedding{.ids = batch.ids, .table = embedding_, .out = all.residual});
  add_and_norm(layers_.front().attention_norm);
  std::int64_t sparse_layer = 0;
  for (std::int64_t index = 0; index < config_.layers; ++index) {
    Activations x = all;
    attend(execute, index, batch, state, x);
    delta = x.delta;
    add_and_norm(layers_[index].mlp_norm);

    if (config_.mixture.is_sparse(index))
      x.expert_ids = all.expert_ids.slice(1, routes * sparse_layer++, routes);
    if (fault_ == PlantedFault::batch_rounding && index == config_.layers / 2 && x.delta.shape[0] > 1)
      x.delta.dtype = dtype();
    layers_[index].feed_forward.apply(execute, x);
    delta = x.delta;
    add_and_norm(index + 1 < config_.layers ? layers_[index + 1].attention_norm : final_norm_);
    if (x.trace.elements() > 0)
      execute.copy(x.residual, x.trace.slice(1, index * config_.hidden, config_.hidden));
  }
  return all.normed;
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

void Decoder::logits(Executor& execute, const TensorView& hidden, const TensorView& out,
                     const Activations& room) const {
  head_.apply(execute, hidden, out, room.fp8);
}

}  // namespace samebits
