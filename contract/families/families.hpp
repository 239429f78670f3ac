// Every op's registration.
#pragma once

#include <vector>

#include "harness/spec.hpp"

namespace samebits::contract {

Spec fp8_gemm_spec();
Spec dense_gemm_spec();
Spec fp8_grouped_gemm_spec();
Spec fp8_masked_gemm_spec();
Spec fp8_moe_spec();
Spec dense_moe_spec();
Spec moe_combine_spec();
Spec exl3_decode_spec();
Spec exl3_linear_spec();
Spec exl3_linears_spec();
Spec exl3_moe_spec();
Spec fp8_quantize_spec();
Spec fp8_quantize_weight_spec();
Spec rms_norm_spec();
Spec rms_norm_quantize_spec();
Spec swiglu_spec();
Spec swiglu_quantize_spec();
Spec hyper_inject_spec();
Spec hyper_gates_spec();
Spec hyper_mean_spec();
Spec hyper_mix_spec();
Spec route_spec();
Spec top_k_spec();
Spec rope_spec();
Spec rope_cache_write_spec();
Spec embedding_spec();
Spec ngram_hash_spec();
Spec ngram_gate_spec();
Spec output_gate_spec();
Spec output_gate_quantize_spec();
Spec greedy_choice_spec();
Spec sample_spec();
Spec cache_write_spec();
Spec paged_attention_spec();
Spec expand_blocks_spec();
Spec resolve_slots_spec();
Spec sparse_attention_spec();
Spec sparse_partials_spec();
Spec merge_partials_spec();
Spec index_prepare_spec();
Spec index_scores_spec();
Spec index_select_spec();
Spec causal_conv_spec();
Spec gated_norm_spec();
Spec gated_delta_net_spec();

inline Spec multiplying(Products products, Spec spec) {
  spec.products = products;
  return spec;
}

inline std::vector<Spec> all_specs() {
  return {multiplying(Products::fp8, fp8_gemm_spec()),
          multiplying(Products::sixteen_bit, dense_gemm_spec()),
          multiplying(Products::fp8, fp8_grouped_gemm_spec()),
          multiplying(Products::fp8, fp8_masked_gemm_spec()),
          multiplying(Products::fp8, fp8_moe_spec()),
          multiplying(Products::sixteen_bit, dense_moe_spec()),
          moe_combine_spec(),
          fp8_quantize_spec(),
          fp8_quantize_weight_spec(),
          rms_norm_spec(),
          rms_norm_quantize_spec(),
          swiglu_spec(),
          swiglu_quantize_spec(),
          hyper_inject_spec(),
          hyper_gates_spec(),
          hyper_mean_spec(),
          multiplying(Products::sixteen_bit, hyper_mix_spec()),
          route_spec(),
          top_k_spec(),
          rope_spec(),
          rope_cache_write_spec(),
          embedding_spec(),
          ngram_hash_spec(),
          ngram_gate_spec(),
          output_gate_spec(),
          output_gate_quantize_spec(),
          greedy_choice_spec(),
          sample_spec(),
          cache_write_spec(),
          multiplying(Products::sixteen_bit, paged_attention_spec()),
          expand_blocks_spec(),
          resolve_slots_spec(),
          multiplying(Products::sixteen_bit, sparse_attention_spec()),
          multiplying(Products::sixteen_bit, sparse_partials_spec()),
          merge_partials_spec(),
          index_prepare_spec(),
          multiplying(Products::sixteen_bit, index_scores_spec()),
          multiplying(Products::sixteen_bit, index_select_spec()),
          causal_conv_spec(),
          gated_norm_spec(),
          gated_delta_net_spec(),
          multiplying(Products::sixteen_bit, exl3_moe_spec()),
          multiplying(Products::sixteen_bit, exl3_linears_spec()),
          exl3_decode_spec(),
          multiplying(Products::sixteen_bit, exl3_linear_spec())};
}

}  // namespace samebits::contract
