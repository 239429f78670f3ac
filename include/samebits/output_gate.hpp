// The gate between dense attention and its output projection. Where q_proj gives each head's query and then
// its gate, as `both` [rows, heads, 2 * head_size]:
//
//   gate = both.slice(2, head_size, head_size);
//   run(OutputGate{attended, gate, attended});            // For a 16-bit or EXL3 projection, or
//   run(OutputGateQuantize{attended, gate, q, scale});    // for an FP8 one.
//
// head_size is a multiple of 8. Tensors of rank 3 have a contiguous last axis, and may have any spacing on
// the others that keeps each head on a 16-byte boundary.
#pragma once

#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// out = attended * sigmoid(gate).
struct OutputGate {
  static constexpr std::string_view kName = "output_gate";

  TensorView attended;  // [rows, heads, head_size] bf16 or f16
  TensorView gate;      // [rows, heads, head_size], the dtype of attended
  TensorView out;       // [rows, heads, head_size] f32, bf16 or f16, written. It may be attended itself.
};

// OutputGate into the dtype of attended, then Fp8Quantize of each row's heads side by side, in one launch. No
// tensor may overlap one that is written.
struct OutputGateQuantize {
  static constexpr std::string_view kName = "output_gate_quantize";

  TensorView attended;  // [rows, heads, head_size] bf16 or f16
  TensorView gate;      // [rows, heads, head_size], the dtype of attended
  TensorView q;         // [rows, heads * head_size] e4m3, written. Its rows start on 8-byte boundaries.
  TensorView scale;     // [rows, ceil(heads * head_size / 128)] f32, written
  bool ue8m0 = false;
};

}  // namespace samebits
