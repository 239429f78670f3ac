#include "samebits/model.hpp"

#include <utility>

#include "core/gpu.hpp"
#include "engine/weights_hash.hpp"
#include "models/decoder.hpp"

namespace samebits {
namespace {

std::shared_ptr<Decoder> load(const std::filesystem::path& folder, const LoadOptions& options) {
  require_usable(options.device);
  return std::make_shared<Decoder>(folder, options);
}

}  // namespace

Model::Model(const std::filesystem::path& folder, const LoadOptions& options)
    : Model(load(folder, options)) {}

Model::Model(std::shared_ptr<Decoder> decoder)
    : decoder_(std::move(decoder)), hash_(std::make_shared<WeightsHash>()) {}

void Model::check_config(const std::filesystem::path& folder) { read_decoder_config(folder); }

ModelInfo Model::info() const {
  const DecoderConfig& config = decoder_->config();
  return {.architecture = config.architecture,
          .device = decoder_->device(),
          .dtype = decoder_->dtype(),
          .fp8 = decoder_->has_fp8_weights(),
          .exl3 = config.quantization.exl3,
          .vocabulary = config.vocabulary,
          .context_limit = config.rope.positions,
          .layers = config.layers,
          .sparse_layers = config.sparse_layers(),
          .experts_per_token = config.mixture.experts_per_token,
          .indexed_layers = config.indexed_layers(),
          .blocks_per_token = config.indexer.blocks,
          .recurrent = config.is_recurrent()};
}

std::string Model::weights_sha256() const { return hash_->of(*decoder_); }

void Model::update_weights(const Weights& tensors) { decoder_->update(tensors); }

void Model::update_weights(std::string_view name, const TensorView& tensor) {
  decoder_->update({{std::string(name), tensor}});
}

void Model::update_weights(const std::filesystem::path& folder) {
  Checkpoint checkpoint(folder);
  decoder_->update(checkpoint.tensors(), [&](const TensorView& part) { checkpoint.evict(part); });
  checkpoint.evict_all();
  hash_->follow(*decoder_, std::move(checkpoint));
}

void Model::check_weights(const Weights& tensors) const { decoder_->plan_update(tensors); }

}  // namespace samebits
