#pragma once

#include <functional>
#include <memory>
#include <span>

#include "core/growing_tensor.hpp"
#include "core/host_link.hpp"
#include "engine/graph_cache.hpp"
#include "engine/token_feed.hpp"
#include "layers/decoder.hpp"

namespace samebits {

// Takes passes through a model's layers, or through its draft head, with the cache, buffers and graphs of
// those.
class LayerRunner {
 public:
  struct Settings {
    PassShape capacity;  // Without a context.
    CacheShape largest_cache;
    std::int64_t longest_graphed_piece;  // Zero: no graphs.
    std::int64_t drawn_vocabulary;  // The tokens that the engine knows. Relatives pad theirs differently.
    int numerics;
    std::function<void()> poll;
  };

  // What a pass uploads. It is in use until that has run.
  struct Staging {
    explicit Staging(Device device) : arrays(device), looked_up(device) {}

    HostBuffer arrays;
    HostBuffer looked_up;
  };

  struct Uploaded {
    PassShape used;
    PassShape shape;  // With any padding.
    bool graphed;
    PassArrays arrays;
  };

  // `layout` is one of the decoder's.
  LayerRunner(const Decoder& decoder, const Layout& layout, const Settings& settings, Stream stream);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Executor& execute() { return execute_; }
  // After the first upload().
  [[nodiscard]] const Activations& activations() const { return *activations_; }
  // Whether the host must know a pass's tokens to upload it.
  [[nodiscard]] bool looks_tokens_up() const { return layout_.find(kLookedUp) != nullptr; }

  // The cache's content and the graphs stay.
  void grow_cache(const CacheShape& shape);
  // Queues them, in order.
  void copy_in_cache(std::span<const CacheCopy> copies) const;

  // The activations keep their content, unless the pass has more rows than any before, and over 512.
  Uploaded upload(const Pass& pass, const TokenFeed& feed, bool may_be_graphed, Staging& staging);
  // Where it is graphed, `layers` must be the same each time.
  void run(const Uploaded& pass, const std::function<void(Forward&)>& layers);
  // Gives `sample` the logits of `hidden`, and runs it. It may leave out the ids that are not wanted.
  void draw(const Uploaded& pass, const TensorView& hidden, Sample sample, VocabularyParts wanted = {});
  // Of the last draw. They last until the next.
  [[nodiscard]] TensorView logits(std::int64_t outputs) const;
  // Those rows of `all`, until the next call.
  TensorView gather(const TensorView& all, const TensorView& rows);

  // The activations and the workspace: what grows with a pass's rows.
  [[nodiscard]] std::size_t bytes_for_rows() const;
  void add_to(EngineStats& stats) const;

 private:
  void blank_unwanted(VocabularyParts parts, std::int64_t rows);

  [[nodiscard]] std::int64_t array_words(std::int64_t pages) const;
  void make_room(const PassShape& shape, bool wants_blocks);
  void upload_looked_up(const Pass& pass, std::int64_t rows, HostBuffer& buffer);

  const Decoder& decoder_;
  const Layout& layout_;
  Settings settings_;
  Stream stream_;
  Executor execute_;
  GraphCache graphs_;
  std::size_t graphed_workspace_bytes_ = 0;  // A workspace that has grown since has moved.
  ModelCache cache_;
  GrowingTensor arrays_;
  std::unique_ptr<Activations> activations_;
  bool keeps_blocks_ = false;
  Storage storage_;
  TensorView gathered_;
  GrowingTensor logits_;
  VocabularyParts last_parts_;
  std::int64_t blank_rows_ = 0;  // In these, the other parts hold logits that are never drawn.
};

}  // namespace samebits
