#include "layers/compressed_attention.hpp"

#include <algorithm>
#include <cmath>

#include "layers/block_pool.hpp"
#include "layers/rope.hpp"
#include "ops/attention/heads/op.hpp"
#include "ops/attention/rope/yarn.hpp"
#include "ops/attention/window/op.hpp"
#include "samebits/dense.hpp"
#include "samebits/token_indexer.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kSize = window::kSharedSize;
constexpr std::int64_t kRotarySize = 64;

// It turns each block into one normed and rotated entry.
class Compressor {
 public:
  Compressor(const Scope& module, std::int64_t ratio, std::int64_t width, float epsilon,
             Layout::Scratch& scratch)
      : shape_{ratio, width, ratio == BlockKeys::kRatio},
        pool_(module, "ape", shape_, scratch),
        norm_(module.weights.vector(module.name("norm.weight"), {width})),
        epsilon_(epsilon),
        entries_(scratch.take(module.weights.dtype(), width)) {}

  [[nodiscard]] std::int64_t columns() const { return 2 * shape_.channels(); }

  void add_projections(const Scope& module, std::vector<WeightLoader::Module>& all) const {
    for (const char* name : {"wkv", "wgate"})
      all.push_back({.name = module.name(name), .outputs = shape_.channels(), .as_stored = true});
  }

  // From their f32 outputs, which start `projected`.
  [[nodiscard]] BlockPool::Entries compress(const Forward& pass, const TensorView& projected,
                                            const TensorView& rope_table) const {
    BlockPool::Entries made = pool_.pool(pass, projected.slice(1, 0, columns()));
    pass.execute(RmsNorm{.x = made.values, .weight = norm_, .out = pass[entries_], .epsilon = epsilon_});
    made.values = pass[entries_];
    pass.execute(RopeTail{heads_of(made.values, 0, 1, shape_.width), made.starts, rope_table});
    return made;
  }

 private:
  BlockPool::Shape shape_;
  BlockPool pool_;
  TensorView norm_;
  float epsilon_;
  ScratchHandle entries_;
};

// wo_a: a matrix for each group of heads. Only EXL3 stores them apart. Otherwise they are kept in 16 bits.
class GroupProjection {
 public:
  GroupProjection(const Scope& module, const CompressedAttentionConfig& config, Share groups)
      : groups_(groups.count) {
    const WeightLoader& weights = module.weights;
    const std::int64_t inputs = config.heads / config.groups * kSize;
    const std::int64_t outputs = config.group_rank;
    if (!weights.checkpoint.untaken(module.name("wo_a.slice.")).empty()) {
      for (std::int64_t group = 0; group < config.groups; ++group) {
        const std::string name = module.name(fmt::format("wo_a.slice.{}", group));
        if (group >= groups.first && group < groups.end()) {
          slices_.push_back(weights.local({{.name = name, .outputs = outputs, .as_stored = true}}, inputs));
        } else {
          weights.formats.read(weights.checkpoint, {name, outputs, inputs});  // So that it is not left over.
        }
      }
      return;
    }
    const auto cut = [=](const TensorView& matrix, std::span<const Tensor> parts) {
      copy(matrix.slice(0, groups.first * outputs, groups.count * outputs), parts[0]);
    };
    stack_ = weights
                 .rearranged({module.name("wo_a"), config.groups * outputs, inputs},
                             {Dims{groups_ * outputs, inputs}}, cut)
                 .front()
                 .reshape({groups_, outputs, inputs});
  }

  void apply(const Forward& pass, const TensorView& x, const TensorView& out) const {
    const std::int64_t inputs = x.shape[1] / groups_;
    const std::int64_t outputs = out.shape[1] / groups_;
    if (slices_.empty())
      pass.execute(HeadGemm{heads_of(x, 0, groups_, inputs), stack_, heads_of(out, 0, groups_, outputs)});
    for (std::int64_t group = 0; group < std::ssize(slices_); ++group)
      slices_[group].apply(pass, x.slice(1, group * inputs, inputs), out.slice(1, group * outputs, outputs));
  }

 private:
  std::int64_t groups_;
  std::vector<Linear> slices_;
  TensorView stack_;
};

class CompressedLayer final : public Sublayer {
 public:
  // A rank holds whole groups of heads. It repeats the narrow projections, the compressors and the indexer.
  CompressedLayer(const Scope& module, const CompressedAttentionConfig& config, std::int64_t ratio,
                  const Shares& groups)
      : config_(config), ratio_(ratio), to_groups_(module, config, groups.held()) {
    const WeightLoader& weights = module.weights;
    const Shares heads = groups * (config.heads / config.groups);
    config_.heads = heads.held().count;
    Layout::Scratch scratch(module.layout());
    std::vector<WeightLoader::Module> inputs{{module.name("wkv"), kSize},
                                             {module.name("wq_a"), config.query_rank}};
    std::vector queries{WeightLoader::Module::held(module.name("wq_b"), heads * kSize)};
    std::vector<WeightLoader::Module> compressed;
    if (ratio > 0) {
      compressor_.emplace(module / "compressor", ratio, kSize, config.epsilon, scratch)
          .add_projections(module / "compressor", compressed);
      entries_ = {module, "entries", 1, kSize, ratio};
    }
    if (ratio == BlockKeys::kRatio) {
      const Scope at = module / "indexer";
      indexer_
          .emplace(Indexer{{at / "compressor", ratio, kTokenKeySize, config.epsilon, scratch},
                           {at, config.indexer.heads},
                           declare_token_lists(module.layout(), module.prefix, config.indexer)})
          .compressor.add_projections(at / "compressor", compressed);
      inputs.push_back({.name = at.name("weights_proj"), .outputs = config.indexer.heads, .as_stored = true});
      queries.push_back({at.name("wq_b"), config.indexer.heads * kTokenKeySize});
    }
    in_ = weights.local(inputs, module.sizes.hidden);
    if (ratio > 0) to_compress_ = weights.local(compressed, module.sizes.hidden);
    query_norm_ = weights.vector(module.name("q_norm.weight"), {config.query_rank});
    to_queries_ = weights.local(queries, config.query_rank);
    const std::vector<float> ones(kSize, 1.0F);
    ones_ = weights.placer.storage.copy_of(TensorView::packed(ones.data(), DType::f32, {kSize}));
    token_norm_ = weights.vector(module.name("kv_norm.weight"), {kSize});
    sinks_ = weights.joined_in_f32({module.name("attn_sink")}, {config.heads}, heads.held());
    out_ = weights.linear({{module.name("wo_b"), module.sizes.hidden}}, groups * config.group_rank);

    ring_ = {module, weights.dtype(), kSize, config.window - 1};
    rope_table_ = declare_rope_table(module.layout(), ratio > 0 ? config.compressed_rope : config.plain_rope);
    const double per_key = static_cast<double>(2 * config_.heads * kSize) / Work::kAttentionRate;
    module.layout().work(
        module.prefix,
        {.per_row = static_cast<double>(config.window + (indexer_ ? config.indexer.tokens : 0)) * per_key,
         .per_pair = compressor_ && !indexer_ ? per_key / static_cast<double>(ratio) : 0});
    projected_ = scratch.take(weights.dtype(), in_.outputs());
    to_pool_ = scratch.take(DType::f32, to_compress_.outputs());
    low_rank_ = scratch.take(weights.dtype(), config.query_rank);
    queries_ = scratch.take(weights.dtype(), to_queries_.outputs());
    grouped_ = scratch.take(weights.dtype(), config.groups * config.group_rank);
  }

  [[nodiscard]] InputForms reads() const override { return in_.reads() | to_compress_.reads(); }

  void run(const Forward& pass, const Input& x, const Output& out) const override {
    const Batch& batch = pass.batch;
    const TensorView table = pass[rope_table_];
    const TensorView projected = pass[projected_];
    in_.multiply(pass.execute, x, projected);
    if (compressor_) to_compress_.multiply(pass.execute, x, pass[to_pool_]);
    to_queries_.apply_after(pass,
                            RmsNorm{.x = projected.slice(1, kSize, config_.query_rank),
                                    .weight = query_norm_,
                                    .epsilon = config_.epsilon},
                            pass[low_rank_], pass[queries_]);
    const auto norm_and_rotate = [&](const TensorView& heads, const TensorView& weight) {
      pass.execute(RmsNorm{.x = heads, .weight = weight, .out = heads, .epsilon = config_.epsilon});
      pass.execute(RopeTail{heads, batch.positions, table});
    };
    const TensorView q = heads_of(pass[queries_], 0, config_.heads, kSize);
    norm_and_rotate(q, ones_);
    norm_and_rotate(heads_of(projected, 0, 1, kSize), token_norm_);

    const RecentRows recent = ring_.with(pass, projected.slice(1, 0, kSize));
    pass.execute(WindowAttention{.q = q,
                                 .out = q,
                                 .paged = compress(pass),
                                 .recent = recent,
                                 .window = config_.window,
                                 .max_kv_length = batch.max_kv_length,
                                 .scale = static_cast<float>(1 / std::sqrt(double{kSize})),
                                 .sinks = sinks_});
    pass.execute(KeepRecent{recent});
    pass.execute(RopeTail{q, batch.positions, table, /*backwards=*/true});
    to_groups_.apply(pass, pass[queries_].slice(1, 0, config_.heads * kSize),
                     out_.inputs.held().columns_of(pass[grouped_]));
    out_.apply(pass, pass[grouped_], out);
  }

 private:
  struct Indexer {
    Compressor compressor;
    BlockKeys keys;
    ColumnsHandle lists;
  };

  // Stores the blocks that end in this pass, and chooses among all.
  [[nodiscard]] std::optional<PagedKeys> compress(const Forward& pass) const {
    if (!compressor_) return std::nullopt;
    const TensorView table = pass[rope_table_];
    const TensorView cache = entries_.in(pass);
    const BlockPool::Entries made = compressor_->compress(pass, pass[to_pool_], table);
    pass.execute(HeadWrite{heads_of(made.values, 0, 1, kSize), made.slots, cache});
    PagedKeys paged{cache, cache, pass.batch.places(), pass.page_size(), ratio_};
    if (!indexer_) return paged;

    const TensorView queries = columns_from(pass[queries_], config_.heads * kSize);
    pass.execute(
        RopeTail{heads_of(queries, 0, config_.indexer.heads, kTokenKeySize), pass.batch.positions, table});
    paged.chosen = pass[indexer_->lists];
    indexer_->keys.choose(
        pass,
        indexer_->compressor.compress(pass, columns_from(pass[to_pool_], compressor_->columns()), table),
        queries, columns_from(pass[projected_], kSize + config_.query_rank), *paged.chosen);
    return paged;
  }

  CompressedAttentionConfig config_;  // With the heads that this rank holds.
  std::int64_t ratio_;
  Linear in_;           // The token's row, the queries' low-rank form, and the indexer's weights.
  Linear to_compress_;  // For both compressors.
  TensorView query_norm_;
  Linear to_queries_;  // The indexer's too.
  TensorView ones_;
  TensorView token_norm_;
  TensorView sinks_;
  GroupProjection to_groups_;
  Linear out_;
  std::optional<Compressor> compressor_;
  std::optional<Indexer> indexer_;
  HeadCache entries_;
  Ring ring_;
  CacheHandle rope_table_;
  ScratchHandle projected_;
  ScratchHandle to_pool_;
  ScratchHandle low_rank_;
  ScratchHandle queries_;  // Later it holds attention's output.
  ScratchHandle grouped_;
};

// It may list draft heads too.
std::vector<std::int64_t> take_ratios(Config& config, std::int64_t layers) {
  const Json listed = config.take("compress_ratios");
  const auto is_known = [](const Json& ratio) {
    return ratio == 0 || ratio == BlockKeys::kRatio || ratio == 128;
  };
  if (!listed.is_array() || std::ssize(listed) < layers ||
      !std::all_of(listed.begin(), listed.end(), is_known))
    config.refuse_option("compress_ratios", fmt::format("must list 0, 4 or 128 for each of {} layers, not {}",
                                                        layers, brief(listed)));
  const std::vector<std::int64_t> ratios(listed.begin(), listed.begin() + layers);
  config.means("compress_ratios", ratios);
  return ratios;
}

}  // namespace

CompressedAttentionConfig CompressedAttentionConfig::take(Config& config, ModelSizes& sizes,
                                                          const NormConfig& norm) {
  constexpr std::int64_t kMost = 4096;
  config.allow_only("head_dim", kSize);
  config.allow_only("qk_rope_head_dim", kRotarySize);
  config.allow_only("num_key_value_heads", 1);
  config.allow_only("attention_bias", false);

  // Only compressed layers are scaled, and YaRN's factor for the table is left out.
  const RopeOptions rope = take_rope(config, sizes, kRotarySize, std::nullopt);
  RopeConfig compressed = rope.table;
  compressed.theta = config.positive_within("compress_rope_theta", 2, 1e30, 160000);
  if (compressed.yarn) {
    const double factor = std::exchange(compressed.yarn->attention_factor, 1);
    if (rope.score_gain != 1 || (factor != 1 && factor != yarn_gain(compressed.yarn->factor, 1)))
      config.refuse_option("rope_scaling", "has an mscale or an attention_factor, which this model lacks");
  }

  const CompressedAttentionConfig taken{
      .heads = config.size_at_most("num_attention_heads", kMost, 64),
      .query_rank = config.multiple_of("q_lora_rank", 8, kMost, 1024),
      .groups = config.size("o_groups", 8),
      .group_rank = config.multiple_of("o_lora_rank", 8, kMost, 1024),
      .window = config.size_at_most("sliding_window", kMost, 128),
      .plain_rope = {compressed.positions, kRotarySize, rope.table.theta},
      .compressed_rope = compressed,
      .indexer = TokenIndexerConfig::take(config, sizes, {.heads = 64, .tokens = 512, .interleaved = true}),
      .epsilon = norm.epsilon,
      .ratios = take_ratios(config, sizes.layers)};
  if (!taken.indexer.interleaved) config.refuse_option("indexer_rope_interleave", "= false is not supported");
  if (taken.heads % taken.groups != 0)
    config.refuse_option("o_groups",
                         fmt::format("= {} does not divide the {} heads", taken.groups, taken.heads));
  return taken;
}

std::unique_ptr<Sublayer> compressed_attention(const Scope& module, const CompressedAttentionConfig& config,
                                               std::int64_t ratio) {
  return std::make_unique<CompressedLayer>(module, config, ratio, module.weights.ranks.shares(config.groups));
}

}  // namespace samebits
