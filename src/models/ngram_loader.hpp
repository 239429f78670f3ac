#pragma once

#include <functional>
#include <string>

#include "models/decoder_config.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

class WeightLoader;

// As NgramTable::look_up.
using NgramLookup = std::function<void(const TensorView& contexts, const TensorView& out)>;

// The table under `module`, in whichever format it is stored. It stays in the checkpoint's files.
NgramLookup load_ngram_table(WeightLoader& loader, const std::string& module, const NgramConfig& config);

}  // namespace samebits
