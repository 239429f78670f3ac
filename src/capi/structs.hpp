// The structs of samebits.h that start with a header, and the C++ structs that they mirror.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/all_ops.hpp"
#include "samebits/samebits.h"

// X(the C++ struct, the name, the kind). samebits_NAME() takes a samebits_NAME_args.
#define SAMEBITS_FOR_EACH_C_OP(X)                                   \
  X(Fp8Quantize, fp8_quantize, FP8_QUANTIZE)                        \
  X(Fp8QuantizeWeight, fp8_quantize_weight, FP8_QUANTIZE_WEIGHT)    \
  X(Fp8Gemm, fp8_gemm, FP8_GEMM)                                    \
  X(Fp8GroupedGemm, fp8_grouped_gemm, FP8_GROUPED_GEMM)             \
  X(Fp8MaskedGemm, fp8_masked_gemm, FP8_MASKED_GEMM)                \
  X(DenseGemm, dense_gemm, DENSE_GEMM)                              \
  X(Exl3Decode, exl3_decode, EXL3_DECODE)                           \
  X(Exl3Linear, exl3_linear, EXL3_LINEAR)                           \
  X(Exl3Linears, exl3_linears, EXL3_LINEARS)                        \
  X(RmsNorm, rms_norm, RMS_NORM)                                    \
  X(SwiGlu, swiglu, SWIGLU)                                         \
  X(Rope, rope, ROPE)                                               \
  X(Embedding, embedding, EMBEDDING)                                \
  X(Route, route, ROUTE)                                            \
  X(Exl3Moe, exl3_moe, EXL3_MOE)                                    \
  X(Fp8Moe, fp8_moe, FP8_MOE)                                       \
  X(DenseMoe, dense_moe, DENSE_MOE)                                 \
  X(CacheWrite, cache_write, CACHE_WRITE)                           \
  X(PagedAttention, paged_attention, PAGED_ATTENTION)               \
  X(RmsNormQuantize, rms_norm_quantize, RMS_NORM_QUANTIZE)          \
  X(SwiGluQuantize, swiglu_quantize, SWIGLU_QUANTIZE)               \
  X(RopeCacheWrite, rope_cache_write, ROPE_CACHE_WRITE)             \
  X(OutputGate, output_gate, OUTPUT_GATE)                           \
  X(OutputGateQuantize, output_gate_quantize, OUTPUT_GATE_QUANTIZE) \
  X(TopK, top_k, TOP_K)                                             \
  X(IndexPrepare, index_prepare, INDEX_PREPARE)                     \
  X(IndexScores, index_scores, INDEX_SCORES)                        \
  X(IndexSelect, index_select, INDEX_SELECT)                        \
  X(ExpandBlocks, expand_blocks, EXPAND_BLOCKS)                     \
  X(ResolveSlots, resolve_slots, RESOLVE_SLOTS)                     \
  X(SparseAttention, sparse_attention, SPARSE_ATTENTION)            \
  X(SparsePartials, sparse_partials, SPARSE_PARTIALS)               \
  X(MergePartials, merge_partials, MERGE_PARTIALS)                  \
  X(CausalConv, causal_conv, CAUSAL_CONV)                           \
  X(GatedNorm, gated_norm, GATED_NORM)                              \
  X(GatedDeltaNet, gated_delta_net, GATED_DELTA_NET)                \
  X(HyperInject, hyper_inject, HYPER_INJECT)                        \
  X(HyperMix, hyper_mix, HYPER_MIX)                                 \
  X(HyperGates, hyper_gates, HYPER_GATES)                           \
  X(HyperMean, hyper_mean, HYPER_MEAN)                              \
  X(NgramHash, ngram_hash, NGRAM_HASH)                              \
  X(NgramGate, ngram_gate, NGRAM_GATE)                              \
  X(GreedyChoice, greedy_choice, GREEDY_CHOICE)                     \
  X(Sample, sample, SAMPLE)                                         \
  X(MoeCombine, moe_combine, MOE_COMBINE)

struct samebits_exl3_experts {  // NOLINT(readability-identifier-naming)
  samebits::Exl3ExpertViews views;
  std::optional<samebits::Exl3Experts> owner;
};

namespace samebits::capi {

// The arguments of Exl3Experts' constructor.
struct Exl3ExpertsConfig {
  std::vector<Exl3Expert> experts;
  Device device;
  int pieces = 1;
};

// Has kKind, kName, and Mirror: the C++ struct with the same fields, or void if there is none.
template <class CStruct>
struct Facts;

// The struct's size in the first release that had it. Specialise this when a struct first grows.
template <class CStruct>
inline constexpr std::size_t kFirstSize = sizeof(CStruct);

#define SAMEBITS_FACTS(CStruct, MirrorType, name, KIND)          \
  template <>                                                    \
  struct Facts<CStruct> {                                        \
    using Mirror = MirrorType;                                   \
    static constexpr std::string_view kName = #name;             \
    static constexpr samebits_kind kKind = SAMEBITS_KIND_##KIND; \
  };
#define SAMEBITS_OP_FACTS(Op, name, KIND)                \
  SAMEBITS_FACTS(samebits_##name##_args, Op, name, KIND) \
  static_assert(Op::kName == #name);

SAMEBITS_FACTS(samebits_launch, void, launch, LAUNCH)
SAMEBITS_FACTS(samebits_plan, void, plan, PLAN)
SAMEBITS_FACTS(samebits_gpu_info, void, gpu_info, GPU_INFO)
SAMEBITS_FACTS(samebits_rope_config, RopeConfig, rope_config, ROPE_CONFIG)
SAMEBITS_FACTS(samebits_exl3_experts_config, Exl3ExpertsConfig, exl3_experts_config, EXL3_EXPERTS_CONFIG)
SAMEBITS_FOR_EACH_C_OP(SAMEBITS_OP_FACTS)
#undef SAMEBITS_OP_FACTS
#undef SAMEBITS_FACTS

// Calls visit.operator()<CStruct>() for each op's struct.
template <class Visit>
constexpr void for_each_c_op(Visit&& visit) {
#define SAMEBITS_VISIT(Op, name, KIND) visit.template operator()<samebits_##name##_args>();
  SAMEBITS_FOR_EACH_C_OP(SAMEBITS_VISIT)
#undef SAMEBITS_VISIT
}

// Likewise for every struct with a header.
template <class Visit>
constexpr void for_each_c_struct(Visit&& visit) {
  OpList<samebits_launch, samebits_plan, samebits_gpu_info, samebits_rope_config,
         samebits_exl3_experts_config>::for_each(visit);
  for_each_c_op(visit);
}

}  // namespace samebits::capi
