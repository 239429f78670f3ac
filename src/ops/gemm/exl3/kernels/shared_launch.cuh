// Several layers in one launch, each with a run of the blocks along x. Choosing among them costs a kernel
// about 3%, so a single layer has kernels of its own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>

#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/gemm/exl3/kernels/trellis.cuh"

namespace samebits::exl3 {

template <class Params, int Capacity>
class SharedLaunch {
 public:
  SharedLaunch() { std::ranges::fill(first_blocks_, std::numeric_limits<int>::max()); }

  void add(const Params& layer, int blocks) {
    layers_[count_] = layer;
    layers_[count_].first_block = first_blocks_[count_] = blocks_;
    blocks_ += blocks;
    ++count_;
  }
  [[nodiscard]] unsigned blocks() const { return blocks_; }

  [[nodiscard]] __device__ __forceinline__ const Params& own() const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < Capacity; ++i) index += static_cast<int>(blockIdx.x) >= first_blocks_[i] ? 1 : 0;
    return layers_[index];
  }
  // Counted from the layer's first.
  [[nodiscard]] __device__ __forceinline__ int own_block() const {
    return static_cast<int>(blockIdx.x) - (Capacity > 1 ? own().first_block : 0);
  }

 private:
  int first_blocks_[Capacity];
  int count_ = 0;
  int blocks_ = 0;
  Params layers_[Capacity]{};
};

// The least multiple of `step` such that blocks of that many items, each from one job, are at most `room`; or
// else one for each job.
template <class ItemsOf>
int items_in_block(Jobs jobs, int room, int step, const ItemsOf& items_of) {
  const auto blocks_of = [&](int items) {
    int blocks = 0;
    for (const Job& job : jobs) blocks += ceil_div(items_of(job), items);
    return blocks;
  };
  room = std::max(room, static_cast<int>(jobs.size()));
  int items = round_up(ceil_div(blocks_of(1), room), step);
  while (blocks_of(items) > room) items += step;
  return items;
}

// Calls launch(Widths<...>{}, some) for runs of at most `capacity` jobs that one kernel can decode.
template <class Launcher>
void for_each_width_group(Jobs jobs, std::size_t capacity, const Launcher& launch) {
  while (!jobs.empty()) {
    with_width_group(jobs.front().problem.weights, [&]<class Group>(Group group) {
      std::size_t count = 1;
      while (count < std::min(capacity, jobs.size()) && Group::has(jobs[count].problem.weights)) ++count;
      launch(group, jobs.first(count));
      jobs = jobs.subspan(count);
    });
  }
}

}  // namespace samebits::exl3
