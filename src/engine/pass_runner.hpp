#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/event.hpp"
#include "core/growing_tensor.hpp"
#include "core/host_link.hpp"
#include "engine/extra_draws.hpp"
#include "engine/graph_cache.hpp"
#include "engine/loaded_model.hpp"
#include "engine/logits_download.hpp"
#include "engine/pass_arrays.hpp"

namespace samebits {

// Runs one decoder's passes on a stream of its own, with all the memory that they need. Two may be in
// flight: the stream keeps their work on the device apart, and they take turns with two sets of buffers on
// the host.
class PassRunner {
 public:
  struct Settings {
    PassShape capacity;  // Without a context.
    CacheShape largest_cache;
    std::int64_t longest_graphed_piece;  // Zero: no graphs.
    int numerics;
    bool trace;
    std::function<void()> poll;
  };

  // Names a pass, until the second one after it is launched.
  using Ticket = std::size_t;

  PassRunner(const LoadedModel& model, const Settings& settings);
  PassRunner(const PassRunner&) = delete;
  PassRunner& operator=(const PassRunner&) = delete;
  ~PassRunner();

  [[nodiscard]] const Decoder& decoder() const { return decoder_; }
  // Whether the host must know a pass's tokens to launch it.
  [[nodiscard]] bool looks_tokens_up() const { return decoder_.layout().find(kLookedUp) != nullptr; }
  // The cache's content and the graphs stay.
  void grow_cache(const CacheShape& shape);

  // Queues the pass. All but the one before must have been waited for.
  Ticket launch(const Pass& pass);
  // Queues more for some of the last pass's outputs. It may be called again if it throws, after drain().
  void add_extras(const std::vector<ExtraDraw>& extras);
  // Queues them, in order.
  void copy_in_cache(std::span<const CacheCopy> copies);
  // They are valid until the next call.
  PassResults wait(Ticket pass);
  // Waits for all that was queued, even of a pass whose launch failed.
  void drain();
  [[nodiscard]] const ArrivingLogits& logits(Ticket pass) const { return on_host_[pass].arriving; }

  // The activations and the workspace: what grows with a pass's rows.
  [[nodiscard]] std::size_t bytes_for_rows() const;
  void add_to(EngineStats& stats) const;

 private:
  // What one pass uploads and downloads.
  struct OnHost {
    explicit OnHost(Device device);

    HostBuffer arrays;
    HostBuffer looked_up;
    HostBuffer experts;
    HostBuffer blocks;
    HostBuffer trace;
    ExtraDraws::Queued extras;
    PassResults results;  // Without the draws.
    Event has_run;
    ArrivingLogits arriving;
  };

  [[nodiscard]] bool takes_graph(const Pass& pass) const;
  // With its outputs in a block laid out as draws_.
  [[nodiscard]] static Sample with_draws(Sample sample, const TensorView& block);
  [[nodiscard]] std::int64_t array_words(std::int64_t pages) const;
  void make_room(const PassShape& shape);
  [[nodiscard]] TensorView logits_of(std::int64_t outputs) const;
  void upload_looked_up(const Pass& pass, std::int64_t rows);
  void feed_back(const Pass& pass, const TensorView& ids);
  void draw(const PassArrays& arrays, const PassShape& shape);
  void download(const Pass& pass, const PassShape& used, const PassShape& padded);

  const Decoder& decoder_;
  Settings settings_;
  std::shared_ptr<CUstream_st> stream_;
  Executor execute_;
  GraphCache graphs_;
  std::size_t graphed_workspace_bytes_ = 0;  // A workspace that has grown since has moved.
  ModelCache cache_;
  GrowingTensor arrays_;

  Storage storage_;
  std::unique_ptr<Activations> activations_;
  TensorView trace_;  // Without columns, unless the settings ask for it.
  TensorView gathered_;
  GrowingTensor logits_;
  TensorView draws_;  // The log-probabilities and then the ids, so that one copy fetches both.
  ExtraDraws extras_;
  std::vector<const Token*> drawn_;  // Where each output of the last pass has its token, on the device.

  std::array<OnHost, 2> on_host_;
  Ticket last_ = 0;
  LogitsDownload logits_download_;  // Last, since it waits for its copies as it is destroyed.
};

}  // namespace samebits
