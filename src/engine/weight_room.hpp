// Whether a model's weights will fit, found out before they are read.
#pragma once

#include <cstddef>

#include "layers/decoder.hpp"

namespace samebits {

// What one of so many ranks would hold. Rank 0 holds the most.
std::size_t weight_bytes(const ModelConfig& config, const StoredTensors& checkpoint, Decoder::Options options,
                         int ranks, int rank = 0);

// Throws DeviceError if this rank's take more than `free_bytes`, with the fewest ranks that would do.
void require_room(const ModelConfig& config, const StoredTensors& checkpoint, const Decoder::Options& options,
                  std::size_t free_bytes);

}  // namespace samebits
