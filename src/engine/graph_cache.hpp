#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "engine/pass_arrays.hpp"
#include "samebits/device.hpp"

namespace samebits {

// A graph for each shape. A shape's first pass is launched op by op, which also sizes the workspace, and the
// graph is captured while the GPU is busy with that.
class GraphCache {
 public:
  GraphCache(Device device, Stream stream) : device_(device), stream_(stream) {}

  // Few enough shapes to keep graphs for, without much idle work, and within `capacity`.
  static PassShape padded(PassShape shape, const PassShape& capacity);

  // `body` queues the pass.
  void run(const PassShape& shape, const std::function<void()>& body);
  // After any memory that the graphs use has moved.
  void clear() { graphs_.clear(); }

  [[nodiscard]] std::int64_t captures() const { return captures_; }
  [[nodiscard]] std::int64_t replays() const { return replays_; }

 private:
  struct Graph {
    std::function<void()> replay;
    std::int64_t last_use = 0;
  };

  Device device_;
  Stream stream_;
  std::map<PassShape, Graph> graphs_;
  std::int64_t uses_ = 0;
  std::int64_t captures_ = 0;
  std::int64_t replays_ = 0;
};

}  // namespace samebits
