#include "layers/token_indexer.hpp"

#include <fmt/core.h>

#include "layers/block_pool.hpp"
#include "layers/rope.hpp"
#include "ops/attention/token_indexer/op.hpp"
#include "samebits/top_k.hpp"

namespace samebits {
namespace {

struct KeyWeights {
  explicit KeyWeights(const Scope& module)
      : weight(module.weights.vector(module.name("k_norm.weight"), {kTokenKeySize})),
        bias(module.weights.vector(module.name("k_norm.bias"), {kTokenKeySize})) {}

  TensorView weight;
  TensorView bias;
};

class ByToken final : public TokenIndexer {
 public:
  ByToken(const Scope& module, const TokenIndexerConfig& config, const RopeConfig& rope)
      : config_(config),
        norm_(module),
        keys_(module.layout().cache(module.name("keys"), module.weights.dtype(),
                                    [](const CacheShape& cache) {
                                      return Dims{cache.pages, cache.page_size, kTokenKeySize};
                                    })),
        rope_table_(declare_rope_table(module.layout(), rope)) {
    module.layout().work(module.prefix, {.per_pair = static_cast<double>(config.heads * kTokenKeySize) /
                                                     Work::kAttentionRate});
  }

  // As in the published FP8 checkpoints, only the heads' weights are left unquantized.
  [[nodiscard]] Projections projections(const Scope& module) const override {
    return {{{module.name("wk"), kTokenKeySize},
             {.name = module.name("weights_proj"), .outputs = config_.heads, .as_stored = true}},
            {module.name("wq_b"), config_.heads * kTokenKeySize}};
  }

  [[nodiscard]] TensorView choose(const Forward& pass, const TensorView& of_input, const TensorView& queries,
                                  const TensorView& lists) const override {
    const Batch& batch = pass.batch;
    const TensorView q = heads_of(queries, 0, config_.heads, kTokenKeySize);
    pass.execute(TokenKeyWrite{.q = q,
                               .k = of_input.slice(1, 0, kTokenKeySize),
                               .weight = norm_.weight,
                               .bias = norm_.bias,
                               .positions = batch.positions,
                               .table = pass[rope_table_],
                               .slots = batch.slots,
                               .index_cache = pass[keys_],
                               .interleaved = config_.interleaved});
    pass.execute(TokenSelect{.q = q,
                             .weights = of_input.slice(1, kTokenKeySize, config_.heads),
                             .index_cache = pass[keys_],
                             .places = batch.places(),
                             .tokens = lists,
                             .max_kv_length = batch.max_kv_length});
    return lists;
  }

 private:
  TokenIndexerConfig config_;
  KeyWeights norm_;
  CacheHandle keys_;
  CacheHandle rope_table_;
};

class ByBlock final : public TokenIndexer {
 public:
  ByBlock(const Scope& module, const TokenIndexerConfig& config, Layout::Scratch& scratch)
      : heads_(config.heads),
        norm_(module),
        pool_(module, "index_kpool_compress_ape",
              {.ratio = BlockKeys::kRatio, .width = kTokenKeySize, .dtype = module.weights.dtype()}, scratch),
        keys_(module, config.heads),
        tokens_(scratch.take(DType::i32, config.tokens + BlockKeys::kRatio - 1)) {}

  // As in the published FP8 checkpoint, none is quantized.
  [[nodiscard]] Projections projections(const Scope& module) const override {
    return {{{.name = module.name("wk"), .outputs = kTokenKeySize, .as_stored = true},
             {.name = module.name("index_kpool_compress_gate"),
              .outputs = kTokenKeySize,
              .as_stored = true,
              .is_bare = true},
             {.name = module.name("weights_proj"), .outputs = heads_, .as_stored = true}},
            {.name = module.name("wq_b"), .outputs = heads_ * kTokenKeySize, .as_stored = true}};
  }

  [[nodiscard]] TensorView choose(const Forward& pass, const TensorView& of_input, const TensorView& queries,
                                  const TensorView& lists) const override {
    constexpr std::int64_t kKeyAndGates = 2 * std::int64_t{kTokenKeySize};
    pass.execute(KeyNorm{of_input.slice(1, 0, kTokenKeySize), norm_.weight, norm_.bias});
    keys_.choose(pass, pool_.pool(pass, of_input.slice(1, 0, kKeyAndGates)), queries,
                 of_input.slice(1, kKeyAndGates, heads_), lists);
    pass.execute(ExpandBlocks{.blocks = lists,
                              .positions = pass.batch.positions,
                              .list = pass[tokens_],
                              .ratio = BlockKeys::kRatio});
    return pass[tokens_];
  }

 private:
  std::int64_t heads_;
  KeyWeights norm_;
  BlockPool pool_;
  BlockKeys keys_;
  ScratchHandle tokens_;
};

}  // namespace

TokenIndexerConfig TokenIndexerConfig::take(Config& config, const ModelSizes& sizes,
                                            const TokenIndexerConfig& defaults) {
  config.allow_only("index_head_dim", kTokenKeySize);
  const std::int64_t heads = config.multiple_of("index_n_heads", 8, kMaxTokenIndexHeads, defaults.heads);
  if (sizes.context_limit > TopK::kMaxScores) {
    config.refuse_option("max_position_embeddings",
                         fmt::format("gives a context of {} tokens, but an indexer takes at most {}",
                                     sizes.context_limit, TopK::kMaxScores));
  }
  return {heads, config.size_at_most("index_topk", TopK::kMaxChosen, defaults.tokens),
          config.flag("indexer_rope_interleave", defaults.interleaved)};
}

void TokenIndexerConfig::take_pooling(Config& config) {
  config.require("index_kpool", BlockKeys::kRatio);
  config.allow_only("index_kpool_compress", true);
  config.allow_only("index_kpool_always_select_tail", true);
  if (tokens % BlockKeys::kRatio != 0)
    config.refuse_option("index_topk",
                         fmt::format("must be a multiple of {}, not {}", BlockKeys::kRatio, tokens));
  pools = true;
}

ColumnsHandle declare_token_lists(Layout& layout, const std::string& owner,
                                  const TokenIndexerConfig& config) {
  return layout.columns(kChosenBlocks, owner, DType::i32,
                        config.tokens / (config.pools ? BlockKeys::kRatio : 1));
}

std::unique_ptr<TokenIndexer> load_indexer(const Scope& module, const TokenIndexerConfig& config,
                                           const RopeConfig& rope, Layout::Scratch& scratch) {
  if (config.pools) return std::make_unique<ByBlock>(module, config, scratch);
  return std::make_unique<ByToken>(module, config, rope);
}

}  // namespace samebits
