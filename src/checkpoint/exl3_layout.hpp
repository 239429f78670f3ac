// How checkpoints describe and store EXL3 weights.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.hpp"
#include "samebits/exl3.hpp"

namespace samebits {

class Config;

// One module's tensors, on the CPU.
struct StoredExl3 {
  TensorView trellis;  // In the mapped file, at any address.
  Exl3Codebook codebook;
  Tensor suh;
  Tensor svh;
  std::optional<Tensor> bias;
};

// Takes the rest of a quantization_config whose method is exl3.
void take_exl3_scheme(Config& scheme);

// Takes the section with which config.json announces experts that are stored per rank, if it has one.
bool take_per_rank_scheme(Config& config);

// A size of the model, as the converter pads it.
std::int64_t exl3_padded(std::int64_t size);

// Whether the module is quantized. Refuses one that is stored in slices.
bool holds_exl3(const Checkpoint& checkpoint, const std::string& module);

// The sizes are the model's, without padding.
StoredExl3 take_exl3(Checkpoint& checkpoint, const std::string& module, std::int64_t inputs,
                     std::int64_t outputs, bool has_bias);

}  // namespace samebits
