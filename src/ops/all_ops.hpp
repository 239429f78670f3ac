// Every public op, for code that is written once for all of them. A test holds the list to the contract's.
#pragma once

#include <cstddef>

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
#include "samebits/moe.hpp"
#include "samebits/moe_combine.hpp"
#include "samebits/ngram.hpp"
#include "samebits/norm.hpp"
#include "samebits/output_gate.hpp"
#include "samebits/rope.hpp"
#include "samebits/router.hpp"
#include "samebits/sampling.hpp"
#include "samebits/sparse_attention.hpp"
#include "samebits/token_lists.hpp"
#include "samebits/top_k.hpp"

namespace samebits {

template <class... Ops>
struct OpList {
  static constexpr std::size_t kCount = sizeof...(Ops);

  // Takes a lambda such as []<class Op>() { ... }.
  template <class Visit>
  static constexpr void for_each(Visit&& visit) {
    (visit.template operator()<Ops>(), ...);
  }
};

using AllOps =
    OpList<SwiGlu, CacheWrite, PagedAttention, CausalConv, GatedNorm, GatedDeltaNet, DenseGemm, Embedding,
           Exl3Decode, Exl3Linear, Exl3Linears, Fp8Quantize, Fp8QuantizeWeight, Fp8Gemm, Fp8GroupedGemm,
           Fp8MaskedGemm, RmsNormQuantize, SwiGluQuantize, RopeCacheWrite, HyperInject, HyperMix, HyperGates,
           HyperMean, IndexPrepare, IndexScores, IndexSelect, Exl3Moe, Fp8Moe, DenseMoe, MoeCombine,
           NgramHash, NgramGate, RmsNorm, OutputGate, OutputGateQuantize, Rope, Route, GreedyChoice, Sample,
           SparseAttention, SparsePartials, MergePartials, ExpandBlocks, ResolveSlots, TopK>;

}  // namespace samebits
