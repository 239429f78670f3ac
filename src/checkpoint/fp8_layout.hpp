// How checkpoints describe and store block-FP8 weights.
#pragma once

#include <string>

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

// The scales of the e4m3 weight of `module`, under any of their names, widened to f32.
Tensor take_fp8_scales(Checkpoint& checkpoint, const std::string& module, const Dims& weight_shape);
// For a module whose weight is not e4m3.
void refuse_fp8_scales(const Checkpoint& checkpoint, const std::string& module);

}  // namespace samebits
