#include "models/decoder.hpp"

#include <algorithm>

#include "samebits/attention.hpp"
#include "samebits/embedding.hpp"
#include "samebits/fused.hpp"
#include "samebits/norm.hpp"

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
      .chosen_blocks = storage.packed(DType::i32, {rows, 0}),
      .ngrams = storage.packed(dtype(), {rows, 0}),
      .trace = storage.packed(DType::f32, {rows, 0}),
      .fp8 = Fp8Scratch(storage, rows, std::max({config_.hidden, q_size, mlp_width}))};
}

TensorView Decoder::forward(Executor& execute, const Batch& batch, const ModelCache& state,
                            const Activations& room) const {
  const Activations all = room.first(batch.ids.shape[0]);
  const std::int64_t routes = config_.mixture.experts_per_token;
  std::optional<TensorView> delta;
  const auto add_and_norm = [&](const TensorView& weight, InputForms forms) {
    if (!forms.fp8) {
      return execute(RmsNorm{.x = all.residual,
                             .weight = weight,
                             .out = all.normed,
                             .delta = delta,
                             .epsilon = config_.norm_epsilon});
    }
    execute(RmsNormQuantize{.x = all.residual,
                            .weight = weight,
                            .q = all.fp8.values(all.normed),
                            .scale = all.fp8.scales(all.normed),
                            .delta = delta,
                            .out = forms.plain ? std::optional(all.normed) : std::nullopt,
                            .normed_dtype = dtype(),
                            .epsilon = config_.norm_epsilon,
                            .ue8m0 = forms.ue8m0});
  };
  // It completes the residual of the layer before.
  const auto norm_for_layer = [&](std::int64_t index) {
    if (index == config_.layers) return add_and_norm(final_norm_, {.plain = true});
    add_and_norm(layers_[index].attention_norm, layers_[index].qkv.reads());
  };

  execute(Embedding{.ids = batch.ids, .table = embedding_, .out = all.residual});
  norm_for_layer(0);
  std::int64_t sparse_layer = 0;
  for (std::int64_t index = 0; index < config_.layers; ++index) {
    Activations x = all;
    attend(execute, index, batch, state, x);
    delta = x.delta;
    add_and_norm(layers_[index].mlp_norm, layers_[index].feed_forward.reads());

    if (config_.mixture.is_sparse(index))
      x.expert_ids = all.expert_ids.slice(1, routes * sparse_layer++, routes);
    if (fault_ == PlantedFault::batch_rounding && index == config_.layers / 2 && x.delta.shape[0] > 1)
      x.delta.dtype = dtype();
    layers_[index].feed_forward.apply(execute, x);
    delta = x.delta;
    norm_for_layer(index + 1);
    if (x.trace.elements() > 0)
      execute.copy(x.residual, x.trace.slice(1, index * config_.hidden, config_.hidden));
  }
  return all.normed;
}

void Decoder::attend(Executor& execute, std::size_t index, const Batch& batch, const ModelCache& state,
                     const Activations& x) const {
  const Layer& layer = layers_[index];
  const auto& [k_cache, v_cache] = state.layers[index];
  const auto flat = [](const TensorView& heads) {
    return heads.reshape({heads.shape[0], heads.shape[1] * heads.shape[2]});
  };
  const TensorView q = x.qkv.slice(1, 0, config_.heads);
  const TensorView k = x.qkv.slice(1, config_.heads, config_.kv_heads);
  const TensorView v = x.qkv.slice(1, config_.heads + config_.kv_heads, config_.kv_heads);

  layer.qkv.multiply(execute, x.normed, flat(x.qkv), x.fp8);
  execute(RopeCacheWrite{.q = q,
                         .k = k,
                         .v = v,
                         .positions = batch.positions,
                         .table = state.rope_table,
                         .slots = batch.slots,
                         .k_cache = k_cache,
                         .v_cache = v_cache,
                         .q_norm = layer.q_norm,
                         .k_norm = layer.k_norm,
                         .epsilon = config_.norm_epsilon});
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

void Decoder::look_up_ngrams(const TensorView& /*contexts*/, const TensorView& /*ngrams*/) const {}

void Decoder::logits(Executor& execute, const TensorView& hidden, const TensorView& out,
                     const Activations& room) const {
  head_.apply(execute, hidden, out, room.fp8);
}

}  // namespace samebits
