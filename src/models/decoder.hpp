// Llama, Qwen2 and Qwen3, dense or with experts, written once in ops for every device.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "models/activations.hpp"
#include "models/batch.hpp"
#include "models/decoder_config.hpp"
#include "models/executor.hpp"
#include "models/feed_forward.hpp"
#include "models/linear.hpp"
#include "models/model_cache.hpp"
#include "models/storage.hpp"
#include "models/weight_slots.hpp"
#include "samebits/model.hpp"

namespace samebits {

class Decoder {
 public:
  Decoder(const std::filesystem::path& folder, const LoadOptions& options);
  Decoder(DecoderConfig config, Checkpoint checkpoint, const LoadOptions& options);

  [[nodiscard]] const DecoderConfig& config() const { return config_; }
  [[nodiscard]] Device device() const { return weights_.device(); }
  // Of the activations between ops, and of the cache.
  [[nodiscard]] DType dtype() const { return embedding_.dtype; }
  [[nodiscard]] bool has_fp8_weights() const;

  // Changes whenever the weights do, which outdates all that was cached.
  [[nodiscard]] std::uint64_t weights_version() const { return weights_version_; }
  // The one that was loaded, whatever has been updated since.
  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  // See Model::update_weights. Planning writes nothing.
  WeightUpdate plan_update(const NamedTensors& tensors, const OnRead& on_read = {}) const;
  void update(const NamedTensors& tensors, const OnRead& on_read = {});

  Activations make_activations(Storage& storage, std::int64_t rows) const;
  // For a model whose Activations::ngrams has columns: the host's part of a pass. From `contexts`, i32 [rows,
  // 3] with each row's token and the two before it, or -1 where there is none, it writes those rows on the
  // CPU.
  void look_up_ngrams(const TensorView& contexts, const TensorView& ngrams) const;
  // Adds the batch to the cache, and returns its rows after the final norm, which lie in `room`.
  TensorView forward(Executor& execute, const Batch& batch, const ModelCache& state,
                     const Activations& room) const;
  // `hidden` is any run of the rows that forward() returned.
  void logits(Executor& execute, const TensorView& hidden, const TensorView& out,
              const Activations& room) const;

 private:
  struct Layer {
    TensorView attention_norm;
    Linear qkv;
    std::optional<TensorView> q_norm;
    std::optional<TensorView> k_norm;
    Linear attention_out;
    TensorView mlp_norm;
    FeedForward feed_forward;
  };

  void load(const LoadOptions& options);
  void attend(Executor& execute, std::size_t index, const Batch& batch, const ModelCache& state,
              const Activations& x) const;

  DecoderConfig config_;
  Checkpoint checkpoint_;
  Storage weights_;
  WeightSlots slots_;
  PlantedFault fault_;
  TensorView embedding_;
  std::vector<Layer> layers_;
  TensorView final_norm_;
  Linear head_;
  std::uint64_t weights_version_ = 0;
};

}  // namespace samebits
