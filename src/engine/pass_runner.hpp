#pragma once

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

// Runs one decoder's passes on a stream of its own, with all the memory that they need.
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

  PassRunner(const LoadedModel& model, const Settings& settings);
  PassRunner(const PassRunner&) = delete;
  PassRunner& operator=(const PassRunner&) = delete;
  ~PassRunner();

  [[nodiscard]] const Decoder& decoder() const { return decoder_; }
  // Between passes. The cache's content and the graphs stay.
  void grow_cache(const CacheShape& shape);

  // Queues the pass. The one before must have been waited for.
  void launch(const Pass& pass);
  // Queues more for some of that pass's outputs. It may be called again if it throws, after abandon().
  void add_extras(const std::vector<ExtraDraw>& extras);
  // Queues them, in order.
  void copy_states(std::span<const StateCopy> copies);
  // They are valid until the next pass is launched.
  PassResults wait();
  // Waits for all that was queued, even of a pass whose launch failed.
  void abandon();
  // Those of the last pass's outputs. They stay valid through the next pass.
  [[nodiscard]] const ArrivingLogits& logits() const { return *arriving_; }

  // The activations and the workspace: what grows with a pass's rows.
  [[nodiscard]] std::size_t bytes_for_rows() const;
  void add_to(EngineStats& stats) const;

 private:
  [[nodiscard]] bool takes_graph(const Pass& pass) const;
  // With its outputs in a block laid out as draws_.
  [[nodiscard]] static Sample with_draws(Sample sample, const TensorView& block, std::int64_t outputs);
  [[nodiscard]] std::int64_t array_words(std::int64_t pages) const;
  void make_room(const PassShape& shape);
  [[nodiscard]] TensorView logits_of(std::int64_t outputs) const;
  void upload_looked_up(const Pass& pass, std::int64_t rows);
  void compute(const PassShape& shape);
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

  HostBuffer host_arrays_;
  HostBuffer host_draws_;
  HostBuffer host_experts_;
  HostBuffer host_blocks_;
  HostBuffer host_looked_up_;
  HostBuffer host_trace_;
  Event results_have_arrived_;
  PassResults results_;
  LogitsDownload logits_download_;
  const ArrivingLogits* arriving_ = nullptr;
};

}  // namespace samebits
