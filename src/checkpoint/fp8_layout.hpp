// How checkpoints describe and store block-FP8 weights.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

class Config;

struct Fp8Scheme {
  bool ue8m0 = false;  // Scales are powers of two, so those of activations must be too.
};

// These take the rest of a quantization_config whose method is fp8 or compressed-tensors, and refuse any
// scheme but 128x128 weight blocks with dynamic activation scales.
Fp8Scheme take_fp8_scheme(Config& scheme);
void take_compressed_tensors_scheme(Config& scheme);

// [..., ceil(N / 128), ceil(K / 128)] for a weight of [..., N, K].
Dims fp8_scale_shape(Dims weight_shape);

// What the scales of the tensor `weight` may be called, the usual name first.
std::vector<std::string> fp8_scale_names(const std::string& weight);

// Scales at any address on any device, as packed f32 on the CPU. Refuses a dtype that scales cannot have.
Tensor widen_fp8_scales(const std::string& name, const TensorView& stored);

// The scales of the weight of `module`, under any of their names, widened to f32. A weight has scales exactly
// when it is e4m3; anything else is refused.
std::optional<Tensor> take_fp8_scales(Checkpoint& checkpoint, const std::string& module,
                                      const TensorView& weight);
// The same for a tensor of fused experts, whose name has no ".weight".
std::optional<Tensor> take_fused_fp8_scales(Checkpoint& checkpoint, const std::string& name,
                                            const TensorView& weight);

}  // namespace samebits
