// Brings a pass's logits to the host while the next pass runs.
//
//   the pass's stream   pass N | copy to staging | pass N + 1 ..................... | copy to staging
//   this one's stream                            | part 0 | part 1 | ... | part 7
//   the host                                              | hashes each part as it arrives
//
// The next pass overwrites the logits, at an address that is fixed in its graph. Staging them takes a
// hundredth of the time that they need to cross the bus.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/event.hpp"
#include "core/growing_tensor.hpp"
#include "core/host_link.hpp"

namespace samebits {

// Rows on their way to the host.
class ArrivingLogits {
 public:
  explicit ArrivingLogits(Device device);

  // Waits for them, from any thread. They are packed f32 [count, vocabulary], or have no columns if the pass
  // did not want them.
  [[nodiscard]] TensorView rows(std::int64_t first, std::int64_t count) const;

 private:
  friend class LogitsDownload;

  HostBuffer buffer_;
  TensorView rows_;
  std::int64_t rows_in_part_ = 1;
  std::vector<Event> parts_;
};

class LogitsDownload {
 public:
  LogitsDownload(Device device, std::int64_t most_rows, std::int64_t vocabulary);
  LogitsDownload(const LogitsDownload&) = delete;
  LogitsDownload& operator=(const LogitsDownload&) = delete;
  ~LogitsDownload();

  // `logits` are what the work queued on `producer` will have written. The result stays valid through the
  // next call.
  const ArrivingLogits& start(const TensorView& logits, Stream producer);

  [[nodiscard]] std::size_t device_bytes() const { return staging_.bytes(); }

 private:
  [[nodiscard]] TensorView staged(const TensorView& logits, Stream producer);

  Device device_;
  std::shared_ptr<CUstream_st> stream_;
  GrowingTensor staging_;
  Event staging_is_full_;
  Event staging_is_free_;
  std::array<ArrivingLogits, 2> turns_;
  std::size_t calls_ = 0;
};

}  // namespace samebits
