// Brings a pass's draws and logits to the host while the next pass runs.
//
//   the pass's stream   layers N | head N | layers N + 1 ........................ | head N + 1
//   this one's stream                     | draws | part 0 | part 1 | ... | part 7 |
//   the host                                               | hashes each part as it arrives
//
// Only the next head overwrites them, so only that waits for the download.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/event.hpp"
#include "core/host_link.hpp"

namespace samebits {

// One pass's, on their way to the host.
class ArrivingLogits {
 public:
  explicit ArrivingLogits(Device device);

  // Waits for them.
  [[nodiscard]] TensorView draws() const;
  // Waits for them, from any thread. They are packed f32 [count, vocabulary], or have no columns if the pass
  // did not want them.
  [[nodiscard]] TensorView rows(std::int64_t first, std::int64_t count) const;

 private:
  friend class LogitsDownload;

  HostBuffer draws_buffer_;
  TensorView draws_;
  Event has_draws_;
  HostBuffer buffer_;
  TensorView rows_;
  std::int64_t rows_in_part_ = 1;
  std::vector<Event> parts_;
};

class LogitsDownload {
 public:
  explicit LogitsDownload(Device device);
  LogitsDownload(const LogitsDownload&) = delete;
  LogitsDownload& operator=(const LogitsDownload&) = delete;
  ~LogitsDownload();

  // Once `are_written` is reached.
  void start(const TensorView& draws, const TensorView& logits, const Event& are_written,
             ArrivingLogits& target);
  // What is queued on `writer` from now on waits for all that was started.
  void hold_back(Stream writer) const { has_finished_.hold_back(writer); }

 private:
  Device device_;
  std::shared_ptr<CUstream_st> stream_;
  Event has_finished_;
};

}  // namespace samebits
