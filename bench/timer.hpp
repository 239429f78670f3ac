#pragma once

#include <cstdint>
#include <functional>

#include "samebits/tensor.hpp"

struct CUevent_st;

namespace samebits::bench {

// The launches of one graph together read more than this, so that each finds its data cold in a 50 MB L2.
inline constexpr std::int64_t kColdBytes = 200'000'000;

// How many copies of `bytes` make a cold set.
constexpr int cold_copies(std::int64_t bytes) { return static_cast<int>(kColdBytes / bytes) + 1; }

struct Timing {
  double us = 0;      // The median replay, over its launches.
  double spread = 0;  // The interquartile range of the replays, over that median.
};

struct Workload {
  // Queues launch number `index` of the graph.
  std::function<void(int index, Stream stream)> launch;
  int launches = 1;
  bool flush_l2 = false;  // Before each replay.
};

// Times replays of a CUDA graph on the first GPU.
class Timer {
 public:
  Timer();
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  Timing time(const Workload& workload, int replays = 9);

 private:
  Stream stream_ = nullptr;
  CUevent_st* start_ = nullptr;
  CUevent_st* stop_ = nullptr;
  Tensor flush_;
};

}  // namespace samebits::bench
