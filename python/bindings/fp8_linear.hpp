#pragma once

#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// Fp8Quantize into the workspace, then Fp8Gemm. As one call it spares Python a call and two tensors, which
// cost more than the launches. The variant is the GEMM's.
struct Fp8Linear {
  static constexpr std::string_view kName = "fp8_linear";

  TensorView x;
  TensorView weight;
  TensorView scale;
  TensorView out;
  std::optional<TensorView> bias;
  bool ue8m0 = false;
  bool constant_weights = false;
};

Plan plan(const Fp8Linear& op, const Launch& launch);
// Unless plan() took the call, it may have written to the workspace when it refuses.
Plan run(const Fp8Linear& op, const Launch& launch);

}  // namespace samebits
