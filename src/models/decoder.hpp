// Every architecture, as layers of a mixer and a feed-forward block, written once in ops for every device.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "models/activations.hpp"
#include "models/batch.hpp"
#include "models/connection.hpp"
#include "models/decoder_config.hpp"
#include "models/executor.hpp"
#include "models/feed_forward.hpp"
#include "models/linear.hpp"
#include "models/mixer.hpp"
#include "models/model_cache.hpp"
#include "models/ngram_embedding.hpp"
#include "models/storage.hpp"
#include "models/weight_slots.hpp"
#include "samebits/model.hpp"

namespace samebits {

class Decoder {
 public:
  Decoder(const std::filesystem::path& folder, const LoadOptions& options);
  Decoder(DecoderConfig config, Checkpoint checkpoint, const LoadOptions& options);
  // Its layers refer to its config.
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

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
  // Adds the batch to the cache, and returns its rows as the head takes them, which lie in `room`.
  TensorView forward(Executor& execute, const Batch& batch, const ModelCache& state,
                     const Activations& room) const;
  // `hidden` is any run of the rows that forward() returned.
  void logits(Executor& execute, const TensorView& hidden, const TensorView& out,
              const Activations& room) const;

 private:
  struct Layer {
    std::optional<NgramEmbedding> ngrams;
    std::unique_ptr<Connection> to_mixer;
    std::unique_ptr<Mixer> mixer;
    std::unique_ptr<Connection> to_feed_forward;
    FeedForward feed_forward;
  };

  void load(const LoadOptions& options);
  Layer load_layer(WeightLoader& loader, const std::string& prefix, std::int64_t index) const;
  [[nodiscard]] Needs needs(std::int64_t rows) const;
  void embed(Executor& execute, const Batch& batch, const Activations& x) const;

  DecoderConfig config_;
  Checkpoint checkpoint_;
  Storage weights_;
  WeightSlots slots_;
  PlantedFault fault_;
  TensorView embedding_;
  std::vector<Layer> layers_;
  std::unique_ptr<Connection> to_head_;
  Linear head_;
  std::uint64_t weights_version_ = 0;
};

}  // namespace samebits
