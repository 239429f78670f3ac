// The list of the ops. scripts/generate_ops.py writes it from their headers: do not edit it.
// clang-format off
#pragma once

#include <array>
#include <string_view>

#include "samebits/activation.hpp"
#include "samebits/attention.hpp"
#include "samebits/deltanet.hpp"
#include "samebits/dense.hpp"
#include "samebits/embedding.hpp"
#include "samebits/exl3.hpp"
#include "samebits/exl3_linears.hpp"
#include "samebits/fp8.hpp"
#include "samebits/fp8_grouped.hpp"
#include "samebits/fused.hpp"
#include "samebits/hyper_connections.hpp"
#include "samebits/indexer.hpp"
#include "samebits/latent_attention.hpp"
#include "samebits/moe.hpp"
#include "samebits/moe_combine.hpp"
#include "samebits/ngram.hpp"
#include "samebits/norm.hpp"
#include "samebits/output_gate.hpp"
#include "samebits/rope.hpp"
#include "samebits/router.hpp"
#include "samebits/sampling.hpp"
#include "samebits/sparse_attention.hpp"
#include "samebits/token_indexer.hpp"
#include "samebits/token_lists.hpp"
#include "samebits/top_k.hpp"

// X(the struct, its kName, its C kind), for each op of include/samebits/.
#define SAMEBITS_FOR_EACH_PUBLIC_OP(X) \
  X(Fp8Quantize, fp8_quantize, FP8_QUANTIZE) \
  X(Fp8QuantizeWeight, fp8_quantize_weight, FP8_QUANTIZE_WEIGHT) \
  X(Fp8Gemm, fp8_gemm, FP8_GEMM) \
  X(Fp8GroupedGemm, fp8_grouped_gemm, FP8_GROUPED_GEMM) \
  X(Fp8MaskedGemm, fp8_masked_gemm, FP8_MASKED_GEMM) \
  X(DenseGemm, dense_gemm, DENSE_GEMM) \
  X(Exl3Decode, exl3_decode, EXL3_DECODE) \
  X(Exl3Linear, exl3_linear, EXL3_LINEAR) \
  X(Exl3Linears, exl3_linears, EXL3_LINEARS) \
  X(RmsNorm, rms_norm, RMS_NORM) \
  X(SwiGlu, swiglu, SWIGLU) \
  X(Rope, rope, ROPE) \
  X(Embedding, embedding, EMBEDDING) \
  X(Route, route, ROUTE) \
  X(Exl3Moe, exl3_moe, EXL3_MOE) \
  X(Fp8Moe, fp8_moe, FP8_MOE) \
  X(DenseMoe, dense_moe, DENSE_MOE) \
  X(CacheWrite, cache_write, CACHE_WRITE) \
  X(PagedAttention, paged_attention, PAGED_ATTENTION) \
  X(RmsNormQuantize, rms_norm_quantize, RMS_NORM_QUANTIZE) \
  X(SwiGluQuantize, swiglu_quantize, SWIGLU_QUANTIZE) \
  X(RopeCacheWrite, rope_cache_write, ROPE_CACHE_WRITE) \
  X(OutputGate, output_gate, OUTPUT_GATE) \
  X(OutputGateQuantize, output_gate_quantize, OUTPUT_GATE_QUANTIZE) \
  X(TopK, top_k, TOP_K) \
  X(IndexPrepare, index_prepare, INDEX_PREPARE) \
  X(IndexScores, index_scores, INDEX_SCORES) \
  X(IndexSelect, index_select, INDEX_SELECT) \
  X(ExpandBlocks, expand_blocks, EXPAND_BLOCKS) \
  X(ResolveSlots, resolve_slots, RESOLVE_SLOTS) \
  X(SparseAttention, sparse_attention, SPARSE_ATTENTION) \
  X(SparsePartials, sparse_partials, SPARSE_PARTIALS) \
  X(MergePartials, merge_partials, MERGE_PARTIALS) \
  X(CausalConv, causal_conv, CAUSAL_CONV) \
  X(GatedNorm, gated_norm, GATED_NORM) \
  X(GatedDeltaNet, gated_delta_net, GATED_DELTA_NET) \
  X(HyperInject, hyper_inject, HYPER_INJECT) \
  X(HyperMix, hyper_mix, HYPER_MIX) \
  X(HyperGates, hyper_gates, HYPER_GATES) \
  X(HyperMean, hyper_mean, HYPER_MEAN) \
  X(NgramHash, ngram_hash, NGRAM_HASH) \
  X(NgramGate, ngram_gate, NGRAM_GATE) \
  X(GreedyChoice, greedy_choice, GREEDY_CHOICE) \
  X(Sample, sample, SAMPLE) \
  X(MoeCombine, moe_combine, MOE_COMBINE) \
  X(HeadGemm, head_gemm, HEAD_GEMM) \
  X(LatentCacheWrite, latent_cache_write, LATENT_CACHE_WRITE) \
  X(LatentAttention, latent_attention, LATENT_ATTENTION) \
  X(TokenKeyWrite, token_key_write, TOKEN_KEY_WRITE) \
  X(TokenScores, token_scores, TOKEN_SCORES) \
  X(TokenSelect, token_select, TOKEN_SELECT)

// X(the struct, its kName), for each op that is declared in its own folder. Only the contract needs them all.
#define SAMEBITS_FOR_EACH_INTERNAL_OP(X) \
  X(HardwareExp2, hardware_exp2) \
  X(RopeTail, rope_tail) \
  X(RopeShards, rope_shards) \
  X(HeadWrite, head_write) \
  X(BareLatentWrite, bare_latent_write) \
  X(LatentPartials, latent_partials) \
  X(LatentMerge, latent_merge) \
  X(LendRows, lend_rows) \
  X(FusedAttention, fused_attention) \
  X(PoolBlocks, pool_blocks) \
  X(KeepRecent, keep_recent) \
  X(KeyNorm, key_norm) \
  X(WindowAttention, window_attention) \
  X(ChannelDeltaNet, channel_delta_net) \
  X(AddingFp8Gemm, adding_fp8_gemm) \
  X(AddingDenseGemm, adding_dense_gemm) \
  X(FusedExl3Linear, fused_exl3_linear) \
  X(Exl3SwiGlu, exl3_swiglu) \
  X(ManifoldMix, manifold_mix) \
  X(DealRoutes, deal_routes) \
  X(Mxfp4Moe, mxfp4_moe) \
  X(RoutedExperts, routed_experts) \
  X(SplitColumns, split_columns) \
  X(AdjustLogits, adjust_logits) \
  X(TopLogprobs, top_logprobs)

namespace samebits {

// The values of each enumeration that a public op takes, in order, as C and Python spell them.
template <class Enum>
inline constexpr std::array<std::string_view, 0> kEnumerators{};
template <>
inline constexpr std::array<std::string_view, 2> kEnumerators<NormGate>{
    "silu", "sigmoid"};
template <>
inline constexpr std::array<std::string_view, 3> kEnumerators<Exl3Codebook>{
    "3inst", "mcg", "mul1"};
template <>
inline constexpr std::array<std::string_view, 3> kEnumerators<Scoring>{
    "softmax", "sigmoid", "sqrt_softplus"};
template <>
inline constexpr std::array<std::string_view, 5> kEnumerators<Activation::Kind>{
    "swiglu", "clamped_swiglu", "gelu", "gelu_tanh", "limited_swiglu"};

}  // namespace samebits
