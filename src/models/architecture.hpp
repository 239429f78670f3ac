// Each other .cpp file of this folder is an architecture. The build finds it by its name, which is its
// model_type, and also that of the one function that it defines.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "layers/blueprint.hpp"

namespace samebits {

struct Architecture {
  std::string_view class_stem;       // Of its classes in transformers.
  std::int64_t default_context = 0;  // transformers' max_position_embeddings.
  bool multimodal = false;           // See ModelConfig.
  // Takes its own options out of the config. Those in `sizes`, and those without effect, are dealt with for
  // it.
  Blueprint (*read)(Config& config, ModelSizes sizes) = nullptr;
};

// Refuses by name whatever is not supported.
ModelConfig read_model_config(Json options);
ModelConfig read_model_config_in(const std::filesystem::path& folder);

}  // namespace samebits
