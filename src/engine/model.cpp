#include "samebits/model.hpp"

#include <utility>

#include "engine/loaded_model.hpp"
#include "models/architecture.hpp"

namespace samebits {
namespace {

// How many layers write to a buffer, and how many columns each does.
std::pair<std::int64_t, std::int64_t> extent_of(const Layout& layout, std::string_view name) {
  const Layout::Buffer* buffer = layout.find(name);
  if (buffer == nullptr) return {0, 0};
  return {std::ssize(buffer->owners), buffer->columns / std::ssize(buffer->owners)};
}

}  // namespace

Model::Model(const std::filesystem::path& folder, const LoadOptions& options)
    : Model(LoadedModel::load(folder, options)) {}

Model::Model(std::shared_ptr<LoadedModel> loaded) : loaded_(std::move(loaded)) {}

void Model::check_config(const std::filesystem::path& folder) { read_model_config_in(folder); }

ModelInfo Model::info() const {
  const Decoder& decoder = loaded_->decoder();
  const auto [sparse_layers, experts_per_token] = extent_of(decoder.layout(), kChosenExperts);
  const auto [indexed_layers, blocks_per_token] = extent_of(decoder.layout(), kChosenBlocks);
  return {.architecture = decoder.config().architecture,
          .device = decoder.device(),
          .dtype = decoder.dtype(),
          .fp8 = decoder.uses("fp8"),
          .exl3 = decoder.uses("exl3"),
          .mxfp4 = decoder.uses("mxfp4"),
          .vocabulary = decoder.sizes().vocabulary,
          .context_limit = decoder.sizes().context_limit,
          .layers = decoder.sizes().layers,
          .sparse_layers = sparse_layers,
          .experts_per_token = experts_per_token,
          .indexed_layers = indexed_layers,
          .blocks_per_token = blocks_per_token,
          .recurrent = ModelCache::bytes_for(decoder.layout(), {.states = 1}) > 0,
          .layers_in_files = !decoder.keeps_layers(),
          .config = decoder.config().meaning.dump()};
}

std::string Model::weights_sha256() const { return loaded_->weights_sha256(); }

std::uint64_t Model::weights_version() const { return loaded_->weights_version(); }

void Model::update_weights(const Weights& tensors) { loaded_->update(stored_in(tensors)); }

void Model::update_weights(std::string_view name, const TensorView& tensor) {
  update_weights({{std::string(name), tensor}});
}

void Model::update_weights(const std::filesystem::path& folder) { loaded_->update_from(folder); }

void Model::update_weights_in_parts(const std::function<std::optional<Weights>()>& next) {
  loaded_->update([&]() -> std::optional<StoredTensors> {
    const std::optional<Weights> part = next();
    return part ? std::optional(stored_in(*part)) : std::nullopt;
  });
}

void Model::check_weights(const Weights& tensors) const { loaded_->check_update(stored_in(tensors)); }

}  // namespace samebits
