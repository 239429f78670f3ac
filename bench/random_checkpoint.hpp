// A Qwen3 model's tensors, made up in memory. They overlap in a few pools, so even a large model takes little
// time and room.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "models/decoder_config.hpp"
#include "samebits/model.hpp"

namespace samebits::bench {

// Of the matrices in the layers. Routers are bf16, and so is the head unless it is EXL3.
enum class WeightFormat : std::uint8_t { bf16, fp8, exl3 };

inline constexpr int kExl3Bits = 4;
inline constexpr int kExl3HeadBits = 6;

// Quantized layers add little to the embeddings, so that routes follow the tokens and are as spread as they.
class RandomCheckpoint {
 public:
  // For a GPU as `destination` the pools are pinned, which makes loading several times faster.
  RandomCheckpoint(const DecoderConfig& config, WeightFormat format, std::uint64_t seed,
                   Device destination = {});

  [[nodiscard]] const NamedTensors& tensors() const { return tensors_; }

 private:
  std::vector<std::shared_ptr<void>> pools_;
  NamedTensors tensors_;
};

// Unless it copies them, the tensors must outlive the model.
Model model_of(const DecoderConfig& config, NamedTensors tensors, const LoadOptions& options);

}  // namespace samebits::bench
