#include "layers/latent_attention.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "layers/rope.hpp"
#include "layers/segment_attention.hpp"
#include "ops/attention/latent/op.hpp"
#include "runtime/row_cache.hpp"
#include "samebits/dense.hpp"
#include "samebits/latent_attention.hpp"

namespace samebits {
namespace {

// kv_b_proj has, head by head, the rows that make a key and those that make a value. Queries are multiplied
// by the transpose of the first.
void cut_keys_and_values(const TensorView& matrix, std::span<const Tensor> parts,
                         const LatentAttentionConfig& config, Share heads) {
  const auto* source =
      matrix.as<const std::uint16_t>() + heads.first * (config.plain_size + config.value_size) * kLatentSize;
  for (std::int64_t head = 0; head < heads.count; ++head) {
    auto* transposed = parts[0].as<std::uint16_t>() + head * kLatentSize * config.plain_size;
    for (std::int64_t row = 0; row < config.plain_size; ++row) {
      for (std::int64_t i = 0; i < kLatentSize; ++i) transposed[i * config.plain_size + row] = *source++;
    }
    const std::int64_t count = config.value_size * kLatentSize;
    std::copy_n(std::exchange(source, source + count), count, parts[1].as<std::uint16_t>() + head * count);
  }
}

RowCache declare_latents(const Scope& module, std::int64_t size) {
  const CacheFormat format = module.layout().cache_format();
  const bool is_plain = format == CacheFormat::sixteen_bit;
  const std::int64_t bytes =
      (format == CacheFormat::fp8 ? kFp8LatentBytes : kNvfp4LatentBytes) - 2 * (kLatentRowSize - size);
  return {module.layout(), module.name("latents"), is_plain ? module.weights.dtype() : DType::u8,
          is_plain ? size : bytes, module.weights.ranks};
}

Work work_of(const LatentAttentionConfig& config) {
  const double per_key =
      static_cast<double>(config.heads * (kLatentRowSize + kLatentSize)) / Work::kAttentionRate;
  if (!config.indexer) return {.per_pair = per_key};
  return {.per_row = static_cast<double>(config.indexer->tokens) * per_key};
}

class LatentLayer final : public Sublayer {
 public:
  LatentLayer(const Scope& module, const LatentAttentionConfig& config, ListSource source) : config_(config) {
    const WeightLoader& weights = module.weights;
    Layout::Scratch scratch(module.layout());
    // A rank holds whole heads. It repeats the narrow projections and the indexer, which costs less than
    // gathering them.
    const std::int64_t head_size = config.plain_size + config.rotary_size;
    const Shares& shares = heads_ = weights.heads(config.heads, head_size);
    const std::int64_t heads = config_.heads = shares.held().count;

    std::vector queries{WeightLoader::Module::held(module.name(config.query_rank > 0 ? "q_b_proj" : "q_proj"),
                                                   shares * head_size)};
    std::vector<WeightLoader::Module> inputs{
        config.query_rank > 0 ? WeightLoader::Module{module.name("q_a_proj"), config.query_rank} : queries[0],
        {module.name("kv_a_proj_with_mqa"), row_size()}};
    if (config.indexer) {
      lists_ = declare_token_lists(module.layout(), std::to_string(source.layer), *config.indexer);
      if (source.is_own) {
        indexer_ = load_indexer(module / "indexer", *config.indexer, config.rope, scratch);
        const TokenIndexer::Projections own = indexer_->projections(module / "indexer");
        std::ranges::copy(own.of_input, std::back_inserter(inputs));
        queries.push_back(own.of_queries);
      }
    }

    in_ = weights.local(inputs, module.sizes.hidden);
    projected_ = scratch.take(weights.dtype(), in_.outputs());
    if (config.query_rank > 0) {
      query_norm_ = weights.vector(module.name("q_a_layernorm.weight"), {config.query_rank});
      to_queries_ = weights.local(queries, config.query_rank);
      low_rank_ = scratch.take(weights.dtype(), config.query_rank);
      queries_ = scratch.take(weights.dtype(), to_queries_.outputs());
    }
    latent_norm_ = weights.vector(module.name("kv_a_layernorm.weight"), {kLatentSize});
    const std::vector<TensorView> parts = weights.rearranged(
        {module.name("kv_b_proj"), config.heads * (config.plain_size + config.value_size), kLatentSize},
        {Dims{heads * kLatentSize, config.plain_size}, Dims{heads * config.value_size, kLatentSize}},
        [config, held = shares.held()](const TensorView& matrix, std::span<const Tensor> both) {
          cut_keys_and_values(matrix, both, config, held);
        });
    absorb_ = parts[0].reshape({heads, kLatentSize, config.plain_size});
    to_values_ = parts[1].reshape({heads, config.value_size, kLatentSize});
    out_ = weights.linear({{module.name("o_proj"), module.sizes.hidden}}, shares * config.value_size);
    weights.ignore(module.name("rotary_emb.inv_freq"));

    absorbed_ = scratch.take(weights.dtype(), heads * row_size());
    attended_ = scratch.take(weights.dtype(), out_.inputs.total());
    latents_ = declare_latents(module, row_size());
    if (config.rotary_size > 0) rope_table_ = declare_rope_table(module.layout(), config.rope);
    module.layout().work(module.prefix, work_of(config_));
  }

  [[nodiscard]] InputForms reads() const override { return in_.reads(); }
  [[nodiscard]] bool can_add() const override { return out_.can_add(); }

  void run(const Forward& pass, const Input& x, const Output& out) const override {
    const Batch& batch = pass.batch;
    const TensorView projected = pass[projected_];
    in_.multiply(pass.execute, x, projected);

    TensorView queries = projected.slice(1, 0, latent_column());
    if (config_.query_rank > 0) {
      const RmsNorm norm{
          .x = std::exchange(queries, pass[queries_]), .weight = query_norm_, .epsilon = config_.epsilon};
      to_queries_.apply_after(pass, norm, pass[low_rank_], queries);
    }
    std::optional<TensorView> lists = lists_ ? std::optional(pass[*lists_]) : std::nullopt;
    if (indexer_ && lists) {
      lists = indexer_->choose(pass, columns_from(projected, latent_column() + row_size()),
                               columns_from(queries, query_size()), *lists);
    }

    // Attention's output takes the place of its queries.
    const TensorView q = heads_of(queries, 0, config_.heads, config_.plain_size + config_.rotary_size);
    const TensorView absorbed = heads_of(pass[absorbed_], 0, config_.heads, row_size());
    const TensorView latents = absorbed.slice(2, 0, kLatentSize);
    pass.execute(HeadGemm{q.slice(2, 0, config_.plain_size), absorb_, latents});
    const TensorView latent = projected.slice(1, latent_column(), row_size());
    const TensorView cache = latents_.in(pass);
    if (config_.rotary_size == 0) {
      pass.execute(BareLatentWrite{latent, latent_norm_, batch.slots, cache, config_.epsilon});
    } else {
      pass.execute(LatentCacheWrite{.latent = latent,
                                    .weight = latent_norm_,
                                    .q = q.slice(2, config_.plain_size, config_.rotary_size),
                                    .positions = batch.positions,
                                    .table = pass[rope_table_],
                                    .slots = batch.slots,
                                    .cache = cache,
                                    .q_out = absorbed.slice(2, kLatentSize, config_.rotary_size),
                                    .epsilon = config_.epsilon,
                                    .interleaved = config_.interleaved});
    }
    attend(pass, {.q = absorbed,
                  .cache = cache,
                  .places = batch.places(),
                  .out = latents,
                  .max_kv_length = batch.max_kv_length,
                  .scale = config_.scale,
                  .tokens = lists});
    pass.execute(
        HeadGemm{latents, to_values_,
                 heads_of(pass[attended_], out_.inputs.held().first, config_.heads, config_.value_size)});
    out_.apply(pass, pass[attended_], out);
  }

 private:
  // On a divided cache, each group takes the way that moves fewer bytes.
  void attend(const Forward& pass, const LatentAttention& all) const {
    if (!latents_.is_divided(pass)) return pass.execute(all);
    latents_.keep(pass);
    for (const RequestGroup& group : pass.batch.groups) {
      LatentAttention op = latent::rows_of(all, group.first_row, group.rows);
      op.max_kv_length = group.max_kv_length;
      if (pass.batch.has_whole_segments && !op.tokens && heads_.is_divided() &&
          bytes_by_segments(heads_, op) < latents_.bytes_to_borrow(pass, group)) {
        op.cache = latents_.own(pass);
        attend_by_segments(pass.execute, heads_, op);
      } else {
        latents_.borrow(pass, group, all.tokens);
        pass.execute(op);
      }
    }
  }

  [[nodiscard]] std::int64_t row_size() const { return kLatentSize + config_.rotary_size; }
  [[nodiscard]] std::int64_t query_size() const {
    return config_.heads * (config_.plain_size + config_.rotary_size);
  }
  [[nodiscard]] std::int64_t latent_column() const {
    return config_.query_rank > 0 ? config_.query_rank : query_size();
  }

  LatentAttentionConfig config_;  // With the heads that this rank holds.
  Shares heads_;
  Linear in_;  // The queries or their low-rank form, the latent row, and the indexer's key and weights.
  TensorView query_norm_;
  Linear to_queries_;  // The indexer's too.
  TensorView latent_norm_;
  TensorView absorb_;
  TensorView to_values_;
  Linear out_;
  std::unique_ptr<TokenIndexer> indexer_;
  std::optional<ColumnsHandle> lists_;
  RowCache latents_;
  CacheHandle rope_table_;
  ScratchHandle projected_;
  ScratchHandle low_rank_;
  ScratchHandle queries_;
  ScratchHandle absorbed_;
  ScratchHandle attended_;
};

}  // namespace

LatentAttentionConfig LatentAttentionConfig::take(Config& config, ModelSizes& sizes, const NormConfig& norm,
                                                  const LatentAttentionConfig& defaults) {
  constexpr std::int64_t kMost = 4096;
  const auto aligned = [&](const char* key, std::int64_t fallback) {
    return config.multiple_of(key, 8, kMost, fallback);
  };
  config.allow_only("kv_lora_rank", kLatentSize);
  config.allow_only("qk_rope_head_dim", defaults.rotary_size);
  config.allow_only("attention_bias", false);
  config.drop({"head_dim", "qk_head_dim", "num_key_value_heads"});  // transformers works them out anew.
  const RopeOptions rope =
      defaults.rotary_size > 0 ? take_rope(config, sizes, kLatentRotarySize, std::nullopt) : RopeOptions{};
  const std::int64_t plain_size = aligned("qk_nope_head_dim", defaults.plain_size);
  return {.heads = config.size_at_most("num_attention_heads", kMost, defaults.heads),
          .query_rank = config.is_null("q_lora_rank") ? 0 : aligned("q_lora_rank", defaults.query_rank),
          .plain_size = plain_size,
          .value_size = aligned("v_head_dim", defaults.value_size),
          .rotary_size = defaults.rotary_size,
          .rope = rope.table,
          .interleaved = config.flag("rope_interleave", true),
          .scale = static_cast<float>(rope.score_gain /
                                      std::sqrt(static_cast<double>(plain_size + defaults.rotary_size))),
          .epsilon = norm.epsilon};
}

std::unique_ptr<Sublayer> latent_attention(const Scope& module, const LatentAttentionConfig& config,
                                           ListSource lists) {
  return std::make_unique<LatentLayer>(module, config, lists);
}

}  // namespace samebits
