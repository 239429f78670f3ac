#include "layers/attention.hpp"

#include <fmt/core.h>

#include <vector>

#include "layers/caches.hpp"
#include "layers/rope.hpp"
#include "ops/attention/window/op.hpp"
#include "samebits/attention.hpp"
#include "samebits/fused.hpp"
#include "samebits/indexer.hpp"
#include "samebits/sparse_attention.hpp"

namespace samebits {
namespace {

Work work_of(const AttentionConfig& config) {
  const auto per_key = static_cast<double>(2 * config.heads * config.head_size);
  if (!config.indexer) return {.per_pair = per_key / Work::kAttentionRate};
  return {static_cast<double>(config.indexer->blocks * kIndexBlockTokens) * per_key / Work::kGatheringRate,
          double{kIndexHeads} * kIndexHeadSize / kIndexBlockTokens / Work::kGatheringRate};
}

class Attention final : public Sublayer {
 public:
  Attention(const Scope& module, const AttentionConfig& config) : config_(config) {
    const WeightLoader& weights = module.weights;
    Layout::Scratch scratch(module.layout());
    // A rank holds whole KV heads, with their query heads.
    const Shares kv_heads = weights.heads(config.kv_heads, config.head_size);
    const Shares heads = kv_heads * (config.heads / config.kv_heads);
    config_.kv_heads = kv_heads.held().count;
    config_.heads = heads.held().count;
    const auto projection = [&](const char* name, const Shares& columns) {
      return WeightLoader::Module{.name = module.name(name),
                                  .outputs = columns.total(),
                                  .has_bias = config.qkv_bias,
                                  .only = {columns.held()}};
    };
    std::vector inputs{projection("q_proj", heads * (k_column() / config_.heads)),
                       projection("k_proj", kv_heads * config.head_size),
                       projection("v_proj", kv_heads * config.head_size)};
    if (config.indexer) {
      inputs.push_back(Indexer::projection(module / "indexer"));
      indexer_.emplace(module / "indexer", *config.indexer, scratch);
    }
    in_ = weights.local(inputs, module.sizes.hidden);
    if (config.qk_norm) {
      q_norm_ = weights.vector(module.name("q_norm.weight"), {config.head_size}, config.qk_norm->adds_one);
      k_norm_ = weights.vector(module.name("k_norm.weight"), {config.head_size}, config.qk_norm->adds_one);
    }
    out_ = weights.linear({{module.name("o_proj"), module.sizes.hidden, config.out_bias}},
                          heads * config.head_size);
    // Old checkpoints store these, though they follow from the config.
    weights.ignore(module.name("rotary_emb.inv_freq"));

    keys_ = {module, "keys", config_.kv_heads, config.head_size};
    values_ = {module, "values", config_.kv_heads, config.head_size};
    rope_table_ = declare_rope_table(module.layout(), config.rope);
    module.layout().work(module.prefix, work_of(config_));
    projected_ = scratch.take(weights.dtype(), in_.outputs());
    attended_ = scratch.take(weights.dtype(), config.heads * config.head_size);
  }

  [[nodiscard]] InputForms reads() const override { return in_.reads(); }
  [[nodiscard]] bool can_add() const override { return out_.can_add(); }

  void run(const Forward& pass, const Input& x, const Output& out) const override {
    const Batch& batch = pass.batch;
    const TensorView projected = pass[projected_];
    const TensorView attended = pass[attended_];
    const TensorView keys = keys_.in(pass);
    const TensorView values = values_.in(pass);
    const std::int64_t size = config_.head_size;
    const TensorView q_and_gate = heads_of(projected, 0, config_.heads, k_column() / config_.heads);
    const TensorView q = q_and_gate.slice(2, 0, size);
    const TensorView heads = heads_of(attended, out_.inputs.held().first, config_.heads, size);
    const auto gate = config_.gated ? std::optional(q_and_gate.slice(2, size, size)) : std::nullopt;

    in_.multiply(pass.execute, x, projected);
    const RopeCacheWrite rope{.q = q,
                              .k = heads_of(projected, k_column(), config_.kv_heads, size),
                              .v = heads_of(projected, k_column() + kv_size(), config_.kv_heads, size),
                              .positions = batch.positions,
                              .table = pass[rope_table_],
                              .slots = batch.slots,
                              .k_cache = keys,
                              .v_cache = values,
                              .q_norm = q_norm_,
                              .k_norm = k_norm_,
                              .epsilon = config_.qk_norm.value_or(NormConfig{}).epsilon};
    if (indexer_) {
      pass.execute(rope);
      const std::int64_t own_columns = k_column() + 2 * kv_size();
      const Indexer::Lists lists = indexer_->choose(
          pass, projected.slice(1, own_columns, projected.shape[1] - own_columns), pass[rope_table_], keys);
      pass.execute(SparseAttention{
          .queries =
              {.q = q, .k_cache = keys, .v_cache = values, .slots = lists.slots, .counts = lists.counts},
          .out = heads,
          .gate = gate});
      return out_.apply(pass, attended, out);
    }
    if (pass.only_caches) return pass.execute(rope);
    // Until a sequence outgrows the window, the faster op has the same bits.
    if (config_.window > 0 && batch.max_kv_length > config_.window) {
      pass.execute(rope);
      pass.execute(WindowAttention{.q = q,
                                   .out = heads,
                                   .paged = PagedKeys{keys, values, batch.places(), pass.page_size()},
                                   .window = config_.window,
                                   .max_kv_length = batch.max_kv_length,
                                   .scale = attention::default_scale(static_cast<int>(size))});
      return out_.apply(pass, attended, out);
    }

    const Input input = out_.to_produce(pass, attended);
    for (const RequestGroup& group : batch.groups) {
      const auto own = [&](const TensorView& rows) { return rows.slice(0, group.first_row, group.rows); };
      FusedAttention op{.attention = {.q = own(q),
                                      .k_cache = keys,
                                      .v_cache = values,
                                      .qo_indptr = group.qo_indptr,
                                      .kv_indptr = group.kv_indptr,
                                      .kv_indices = batch.kv_indices,
                                      .kv_last_page_len = group.kv_last_page_len,
                                      .max_kv_length = group.max_kv_length},
                        .gate = gate ? std::optional(own(*gate)) : std::nullopt,
                        .constant_past = batch.constant_past};
      if (batch.constant_past && batch.groups.size() == 1 && takes_new_tokens(op.attention, rope.table)) {
        op.new_tokens = {rope.k, rope.v, rope.table, q_norm_, k_norm_, rope.epsilon};
      } else if (&group == &batch.groups.front()) {
        pass.execute(rope);
      }
      produce(pass.execute, op, input.rows(group.first_row, group.rows));
    }
    out_.apply_produced(pass, attended, out);
  }

 private:
  [[nodiscard]] std::int64_t k_column() const {
    return config_.heads * config_.head_size * (config_.gated ? 2 : 1);
  }
  [[nodiscard]] std::int64_t kv_size() const { return config_.kv_heads * config_.head_size; }

  AttentionConfig config_;  // With the heads that this rank holds.
  Linear in_;               // Queries with their gates, keys, values, and the indexer's.
  std::optional<TensorView> q_norm_;
  std::optional<TensorView> k_norm_;
  std::optional<Indexer> indexer_;
  Linear out_;
  HeadCache keys_;
  HeadCache values_;
  CacheHandle rope_table_;
  ScratchHandle projected_;
  ScratchHandle attended_;
};

}  // namespace

AttentionConfig AttentionConfig::take(Config& config, ModelSizes& sizes, const Defaults& defaults) {
  const std::int64_t heads = config.size("num_attention_heads");
  // transformers reads null as "no groups", whatever the class's default.
  const char* key = "num_key_value_heads";
  const std::int64_t kv_heads =
      config.size(key, config.is_null(key) ? heads : defaults.kv_heads.value_or(heads));
  if (heads % kv_heads != 0)
    config.refuse_option(key, fmt::format("= {} does not divide the {} heads", kv_heads, heads));
  const std::int64_t implied = defaults.head_size.value_or(sizes.hidden / heads);
  const auto head_size = config.one_of("head_dim", {64, 128, 256}, implied).get<std::int64_t>();
  config.means("head_dim", head_size);
  return {heads, kv_heads, head_size,
          take_rope(config, sizes, head_size, defaults.partial_rotary_factor).table};
}

void AttentionConfig::take_window(Config& config, const ModelSizes& sizes) {
  // To transformers, null means no window, but an absent option means one of 4,096 tokens.
  window = config.is_null("sliding_window") ? 0 : config.size("sliding_window", 4096);
  if (window >= sizes.context_limit) window = 0;
  if (window > 0 && head_size == 256)
    config.refuse_option("sliding_window", "needs heads of 64 or 128 values, not 256");
  config.means("sliding_window", window > 0 ? Json(window) : Json());
}

std::unique_ptr<Sublayer> grouped_attention(const Scope& module, const AttentionConfig& config) {
  return std::make_unique<Attention>(module, config);
}

}  // namespace samebits
