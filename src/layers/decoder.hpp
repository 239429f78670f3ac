#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "layers/blueprint.hpp"
#include "layers/vocabulary_parts.hpp"

namespace samebits {

// A blueprint with its weights: embeddings, layers and a head, written once in ops for every device.
class Decoder {
 public:
  struct Options {
    Device device;
    bool quantizes = false;
    CacheFormat cache = CacheFormat::sixteen_bit;
    bool draft_head = false;
    // If the weights take more bytes, each layer is read again for each pass. That is for the CPU only.
    std::size_t budget = SIZE_MAX;
    std::function<void(std::size_t done_bytes, std::size_t total_bytes)> on_progress;
    const Ranks* ranks = &Ranks::alone();  // They must outlive it.
    bool is_dry = false;                   // It reads no matrix, and is good only for weight_bytes().
  };

  Decoder(ModelConfig config, StoredTensors checkpoint, const Options& options);
  // Its layers refer to its formats.
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] const ModelSizes& sizes() const { return config_.blueprint.sizes; }
  [[nodiscard]] Device device() const { return storage_.device(); }
  [[nodiscard]] const Ranks& ranks() const { return ranks_; }
  // Of the activations between ops, and of the cache.
  [[nodiscard]] DType dtype() const { return formats_.dense().dtype(); }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] bool uses(std::string_view format) const { return formats_used_.contains(format); }
  [[nodiscard]] std::string embeddings_name() const { return embeddings_ + ".weight"; }
  // The one that was loaded, whatever has been updated since.
  [[nodiscard]] const StoredTensors& checkpoint() const { return checkpoint_; }
  [[nodiscard]] std::size_t weight_bytes() const { return storage_.bytes() + layer_bytes_; }
  [[nodiscard]] bool keeps_layers() const { return !layers_.empty(); }
  // They are valid only if it does.
  [[nodiscard]] const Slots& slots() const { return slots_; }

  // The host's part of a pass: see LookUp.
  void look_up(const TensorView& contexts, const TensorView& looked_up) const;
  // Adds the batch to the cache, and returns its rows as the head takes them.
  TensorView forward(Forward& pass) const;
  // `hidden` is any run of such rows. Returns the columns of `out` up to the last that it wrote. It may leave
  // out the parts that are not wanted.
  TensorView logits(const Forward& pass, const TensorView& hidden, const TensorView& out,
                    VocabularyParts parts) const;

  // The draft head has a cache and buffers of its own, and the model's logits().
  [[nodiscard]] bool has_draft_head() const { return draft_head_.last != nullptr; }
  [[nodiscard]] const Layout& draft_layout() const { return draft_layout_; }
  // As forward(), for the rows' next tokens and the states in kHeadState. If it `only_caches`, they give
  // nothing.
  void forward_draft_head(Forward& pass, bool only_caches) const;

 private:
  struct LoadedLayer {
    Storage weights;
    Layer layer;
  };

  void load(const Options& options);
  void load_embeddings_and_head(const WeightLoader& weights);
  void load_draft_head(const WeightLoader& shared, bool is_wanted);
  [[nodiscard]] std::string layer_module(std::int64_t index) const;
  [[nodiscard]] LoadedLayer load_layer(const WeightLoader& shared, std::int64_t index) const;
  [[nodiscard]] LoadedLayer load_layer_again(std::int64_t index) const;

  const Ranks& ranks_;
  ModelConfig config_;
  StoredTensors checkpoint_;
  std::string root_;        // What the names of the embeddings and the layers start with.
  std::string embeddings_;  // The module that holds the table.
  Formats formats_;
  std::set<std::string_view> formats_used_;
  Layout layout_;
  Slots slots_;

  Storage storage_;
  TensorView table_;
  std::vector<LookUp> look_ups_;
  std::vector<LoadedLayer> layers_;
  std::size_t layer_bytes_ = 0;  // Also of those that it does not keep.
  std::unique_ptr<Connection> before_head_;
  Linear head_;
  Work logits_work_;
  Layout draft_layout_;
  DraftHead draft_head_;
};

}  // namespace samebits
