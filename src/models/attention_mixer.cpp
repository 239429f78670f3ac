#include <optional>
#include <vector>

#include "models/indexer.hpp"
#include "models/mixer.hpp"
#include "models/weight_loader.hpp"
#include "samebits/attention.hpp"
#include "samebits/fused.hpp"
#include "samebits/output_gate.hpp"
#include "samebits/sparse_attention.hpp"

namespace samebits {
namespace {

class AttentionMixer final : public Mixer {
 public:
  AttentionMixer(WeightLoader& loader, const std::string& module, const DecoderConfig& config,
                 std::int64_t layer)
      : config_(config), layer_(layer) {
    std::vector<WeightLoader::Module> inputs{{module + ".q_proj", config.heads * q_stride(), config.qkv_bias},
                                             {module + ".k_proj", kv_size(), config.qkv_bias},
                                             {module + ".v_proj", kv_size(), config.qkv_bias}};
    if (config.indexer.heads > 0) {
      inputs.push_back(Indexer::projection(module + ".indexer"));
      indexer_.emplace(loader, module + ".indexer", config, layer);
    }
    for (const WeightLoader::Module& input : inputs) projected_size_ += input.outputs;
    in_ = loader.linear(inputs, config.hidden);
    if (config.qk_norm) {
      q_norm_ = loader.norm(module + ".q_norm", config.head_size, config.norms_add_one);
      k_norm_ = loader.norm(module + ".k_norm", config.head_size, config.norms_add_one);
    }
    out_ = loader.linear({{module + ".o_proj", config.hidden, config.attention_out_bias}},
                         config.heads * config.head_size);
    // Old checkpoints store these, though they follow from the config.
    loader.ignore(module + ".rotary_emb.inv_freq");
  }

  [[nodiscard]] Needs needs(Scratch scratch, DType dtype) const override {
    take_buffers(scratch, dtype);
    return Needs::of(scratch, {&in_, &out_});
  }

  [[nodiscard]] InputForms reads() const override { return in_.reads(); }

  void apply(Executor& execute, const Batch& batch, const ModelCache& cache,
             const Activations& x) const override {
    Scratch scratch = x.scratch();
    const auto [projected, attended, lists] = take_buffers(scratch, x.normed.dtype);
    const ModelCache::Layer& kept = cache.layers[layer_];
    const std::int64_t size = config_.head_size;
    const std::int64_t k_column = config_.heads * q_stride();
    const std::int64_t index_column = k_column + 2 * kv_size();
    const TensorView q_and_gate = heads_of(projected, 0, config_.heads, q_stride());
    const TensorView q = q_and_gate.slice(2, 0, size);
    const TensorView out = heads_of(attended, 0, config_.heads, size);
    std::optional<TensorView> gate;
    if (config_.attention_gate) gate = q_and_gate.slice(2, size, size);

    in_.multiply(execute, x.normed, projected, x.fp8);
    execute(RopeCacheWrite{.q = q,
                           .k = heads_of(projected, k_column, config_.kv_heads, size),
                           .v = heads_of(projected, k_column + kv_size(), config_.kv_heads, size),
                           .positions = batch.positions,
                           .table = cache.rope_table,
                           .slots = batch.slots,
                           .k_cache = kept.keys,
                           .v_cache = kept.values,
                           .q_norm = q_norm_,
                           .k_norm = k_norm_,
                           .epsilon = config_.norm_epsilon});
    if (indexer_) {
      indexer_->choose(execute, batch, cache,
                       projected.slice(1, index_column, projected_size_ - index_column), x);
      indexer_->expand(execute, batch, cache, x, lists);
      execute(SparseAttention{.queries = {.q = q,
                                          .k_cache = kept.keys,
                                          .v_cache = kept.values,
                                          .slots = lists.slots,
                                          .counts = lists.counts},
                              .out = out,
                              .gate = gate});
      return out_.apply(execute, attended, x.delta, x.fp8);
    }
    execute(PagedAttention{.q = q,
                           .k_cache = kept.keys,
                           .v_cache = kept.values,
                           .qo_indptr = batch.qo_indptr,
                           .kv_indptr = batch.kv_indptr,
                           .kv_indices = batch.kv_indices,
                           .kv_last_page_len = batch.kv_last_page_len,
                           .out = out,
                           .max_kv_length = batch.max_kv_length});
    if (!gate) return out_.apply(execute, attended, x.delta, x.fp8);
    // It is one projection, so it reads one form.
    if (out_.has_fp8()) {
      execute(OutputGateQuantize{.attended = out,
                                 .gate = *gate,
                                 .q = x.fp8.values(attended),
                                 .scale = x.fp8.scales(attended),
                                 .ue8m0 = out_.ue8m0});
    } else {
      execute(OutputGate{.attended = out, .gate = *gate, .out = out});
    }
    out_.multiply(execute, attended, x.delta, x.fp8);
  }

 private:
  struct Buffers {
    TensorView projected;
    TensorView attended;
    Indexer::Lists lists;
  };

  [[nodiscard]] std::int64_t q_stride() const { return config_.head_size * (config_.attention_gate ? 2 : 1); }
  [[nodiscard]] std::int64_t kv_size() const { return config_.kv_heads * config_.head_size; }

  Buffers take_buffers(Scratch& scratch, DType dtype) const {
    return {.projected = scratch.take(dtype, projected_size_),
            .attended = scratch.take(dtype, config_.heads * config_.head_size),
            .lists = indexer_ ? indexer_->take_lists(scratch) : Indexer::Lists{}};
  }

  const DecoderConfig& config_;
  std::int64_t layer_;
  std::int64_t projected_size_ = 0;
  Linear in_;  // Queries with their gates, keys, values, and the indexer's.
  std::optional<TensorView> q_norm_;
  std::optional<TensorView> k_norm_;
  std::optional<Indexer> indexer_;
  Linear out_;
};

}  // namespace

std::unique_ptr<Mixer> load_attention(WeightLoader& loader, const std::string& module,
                                      const DecoderConfig& config, std::int64_t layer) {
  return std::make_unique<AttentionMixer>(loader, module, config, layer);
}

}  // namespace samebits
