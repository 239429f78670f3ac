#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "core/host_link.hpp"
#include "engine/graph_cache.hpp"
#include "engine/loaded_model.hpp"
#include "engine/pass_arrays.hpp"

namespace samebits {

// Runs one decoder's passes on a stream of its own, with all the memory that they need.
class PassRunner {
 public:
  struct Settings {
    PassShape capacity;  // Without a context.
    std::int64_t page_size;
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
  // The old cache's content is lost. With no pages, it only frees that.
  void replace_cache(const CacheShape& shape);

  // Queues the pass. The one before must have been waited for.
  void launch(const Pass& pass);
  // The logits stay valid through the next pass, and the rest until it is launched.
  PassResults wait();

  void add_to(EngineStats& stats) const;

 private:
  [[nodiscard]] bool takes_graph(const Pass& pass) const;
  // With its outputs in a block laid out as draws_.
  [[nodiscard]] static Sample with_draws(Sample sample, const TensorView& block, std::int64_t outputs);
  void upload_looked_up(const Pass& pass, std::int64_t rows);
  void compute(const PassShape& shape);
  void download(const Pass& pass, const PassShape& used, const PassShape& padded);

  const Decoder& decoder_;
  Settings settings_;
  std::shared_ptr<CUstream_st> stream_;
  Executor execute_;
  GraphCache graphs_;
  std::size_t graphed_workspace_bytes_ = 0;  // A workspace that has grown since has moved.
  std::optional<ModelCache> cache_;
  Tensor arrays_;

  Storage storage_;
  Activations activations_;
  TensorView trace_;  // Without columns, unless the settings ask for it.
  TensorView gathered_;
  TensorView logits_;
  TensorView draws_;  // The log-probabilities and then the ids, so that one copy fetches both.

  HostBuffer host_arrays_;
  HostBuffer host_draws_;
  HostBuffer host_experts_;
  HostBuffer host_blocks_;
  HostBuffer host_looked_up_;
  HostBuffer host_trace_;
  std::array<HostBuffer, 2> host_logits_;
  PassResults results_;
};

}  // namespace samebits
