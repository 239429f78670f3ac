// Neighbouring ops in one launch. Each gives exactly the bits of the separate ops, with every value between
// two steps narrowed to the 16-bit activation type.
#pragma once

#include <optional>
#include <string_view>

#include "samebits/activation.hpp"
#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// RmsNorm, then Fp8Quantize of its result, along rows of D <= 16384. Leading axes are flattened to rows,
// which may have any even spacing. No tensor may overlap one that is written.
struct RmsNormQuantize {
  static constexpr std::string_view kName = "rms_norm_quantize";

  TensorView x;       // [..., D] f32, bf16 or f16. With a delta it must be f32, and is updated in place.
  TensorView weight;  // [D] f32, bf16 or f16
  TensorView q;       // [..., D] e4m3, written
  TensorView scale;   // [..., ceil(D / 128)] f32, written
  std::optional<TensorView> delta;   // [..., D] f32, bf16 or f16
  std::optional<TensorView> out;     // [..., D] of normed_dtype, written: what is quantized
  DType normed_dtype = DType::bf16;  // bf16 or f16. The norm's result is narrowed to it, stored or not.
  float epsilon = 1e-6F;
  bool ue8m0 = false;
};

// SwiGlu into the dtype of gate, then Fp8Quantize. Rows are as for SwiGlu. No tensor may overlap one that is
// written.
struct SwiGluQuantize {
  static constexpr std::string_view kName = "swiglu_quantize";

  TensorView gate;   // [..., I] bf16 or f16
  TensorView up;     // [..., I], the dtype of gate
  TensorView q;      // [..., I] e4m3, written
  TensorView scale;  // [..., ceil(I / 128)] f32, written
  Activation activation;
  bool ue8m0 = false;
};

// RmsNorm of each head of q and of k where there is a weight, then Rope of both, then CacheWrite of k and v.
// Positions are as for Rope, and slots, caches and alignment as in attention.hpp, so a padding row has
// position and slot -1. The finished keys go only to the cache: k itself is left as it was.
struct RopeCacheWrite {
  static constexpr std::string_view kName = "rope_cache_write";

  TensorView q;          // [rows, heads <= 65536, head_size], the dtype of the caches, updated in place
  TensorView k;          // [rows, kv_heads, head_size], the dtype of the caches
  TensorView v;          // [rows, kv_heads, head_size], the dtype of the caches
  TensorView positions;  // [rows] i32
  TensorView table;      // [any, rotary_size] f32, from make_rope_table(); rotary_size <= head_size
  TensorView slots;      // [rows] i32
  TensorView k_cache;    // written
  TensorView v_cache;    // written
  std::optional<TensorView> q_norm;  // [head_size] f32, bf16 or f16
  std::optional<TensorView> k_norm;  // [head_size] f32, bf16 or f16
  float epsilon = 1e-6F;
};

}  // namespace samebits
