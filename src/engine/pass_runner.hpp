#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/event.hpp"
#include "core/host_link.hpp"
#include "engine/extra_draws.hpp"
#include "engine/layer_runner.hpp"
#include "engine/loaded_model.hpp"
#include "engine/logits_download.hpp"

namespace samebits {

// Runs one decoder's passes on a stream of its own, with all the memory that they need. Two may be in
// flight: the stream keeps their work on the device apart, and they take turns with two sets of buffers on
// the host.
class PassRunner {
 public:
  // Names a pass, until the second one after it is launched.
  using Ticket = std::size_t;

  PassRunner(const LoadedModel& model, const LayerRunner::Settings& settings, bool traces);
  PassRunner(const PassRunner&) = delete;
  PassRunner& operator=(const PassRunner&) = delete;
  ~PassRunner() { drain_quietly(); }

  [[nodiscard]] Stream stream() const { return stream_.get(); }
  [[nodiscard]] LayerRunner& layers() { return layers_; }

  // Queues the pass. All but the one before must have been waited for.
  Ticket launch(const Pass& pass, TokenFeed feed = {});
  // Queues more for some of the last pass's outputs. It may be called again if it throws, after drain().
  void add_extras(const std::vector<ExtraDraw>& extras);
  // Where an output of the last pass has its token, on the device.
  [[nodiscard]] const Token* drawn(std::int64_t output) const { return drawn_[output]; }
  // They are valid until the next call.
  PassResults wait(Ticket pass);
  // Waits for all that was queued, even of a pass whose launch failed.
  void drain();
  // For a destructor.
  void drain_quietly();
  [[nodiscard]] const ArrivingLogits& logits(Ticket pass) const { return on_host_[pass].arriving; }

  void add_to(EngineStats& stats) const;

 private:
  // What one pass uploads and downloads.
  struct OnHost {
    explicit OnHost(Device device);

    LayerRunner::Staging staging;
    HostBuffer experts;
    HostBuffer blocks;
    HostBuffer trace;
    ExtraDraws::Queued extras;
    PassResults results;  // Without the draws.
    Event has_run;
    ArrivingLogits arriving;
  };

  // With its outputs in a block laid out as draws_.
  [[nodiscard]] static Sample with_draws(Sample sample, const TensorView& block);
  void draw(const LayerRunner::Uploaded& pass);
  void download(const Pass& pass, const PassShape& used, const PassShape& padded);

  const Decoder& decoder_;
  std::shared_ptr<CUstream_st> stream_;
  LayerRunner layers_;
  Storage storage_;
  TensorView trace_;  // Without columns, unless it traces.
  TensorView draws_;  // The log-probabilities and then the ids, so that one copy fetches both.
  ExtraDraws extras_;
  std::vector<const Token*> drawn_;

  std::array<OnHost, 2> on_host_;
  Ticket last_ = 0;
  LogitsDownload logits_download_;  // Last, since it waits for its copies as it is destroyed.
};

}  // namespace samebits
