#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "samebits/tensor.hpp"

namespace samebits::bench {

// Queues launch number `index` of a graph.
using Launcher = std::function<void(int index, Stream stream)>;

struct Workload {
  std::string_view name;
  Launcher launch;
  int launches = 1;
  bool flush_l2 = false;  // Before each replay.
};

// What launch 0 writes.
struct Outputs {
  std::vector<TensorView> written;
  // For those that it also reads: where their first values are kept, and which they are.
  std::vector<std::pair<TensorView, TensorView>> updated;

  // Poisons them, or puts their first values back.
  void reset(Stream stream) const;
};

struct Timing {
  double us = 0;      // The median replay, over its launches.
  double spread = 0;  // The interquartile range of the replays, over that median.
};

Timing timing_of(std::vector<double> replay_us);

struct Screening {
  double us = 0;
  std::uint64_t checksum = 0;  // Of the outputs of launch 0.
  std::string failure;         // Why it could not be launched.
};

// Times replays of a CUDA graph of each workload.
class Timer {
 public:
  virtual ~Timer() = default;

  // The workloads take turns, so that a drifting clock favours none. The GPU first idles for `rest`.
  virtual std::vector<Timing> time(std::span<const Workload> workloads, int replays,
                                   std::chrono::milliseconds rest) = 0;
  // The better of two replays, each after a flush of L2, so that even a short graph finds its data cold.
  virtual std::vector<Screening> screen(std::span<const Workload> workloads, const Outputs& outputs) = 0;
};

// On the first GPU. Only in a CUDA build.
std::unique_ptr<Timer> make_gpu_timer();

}  // namespace samebits::bench
