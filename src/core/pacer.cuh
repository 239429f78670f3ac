#pragma once

#include <cstdint>

#include "core/pace.hpp"

namespace samebits {

// For the thread that starts a block's loads.
class Pacer {
 public:
  // Blocks take their steps out of turn, so that the grid's loads come evenly.
  __device__ __forceinline__ Pacer(Pace pace, unsigned block)
      : step_ns_(pace.step_ns), due_(now() - kHeadStartNs + step_ns_ * (block % 8) / 8) {}

  // Another thread may set `hurry`, once there is nothing left to hold up.
  __device__ __forceinline__ void await_step(const volatile int* hurry = nullptr) {
    if (step_ns_ == 0) return;
    while (static_cast<std::int32_t>(due_ - now()) > 0 && (hurry == nullptr || *hurry == 0)) __nanosleep(32);
    due_ += step_ns_;
  }

 private:
  static constexpr std::uint32_t kHeadStartNs = 500;  // About DRAM's latency.

  static __device__ __forceinline__ std::uint32_t now() {
    std::uint32_t ns;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(ns));
    return ns;
  }

  std::uint32_t step_ns_;
  std::uint32_t due_;
};

}  // namespace samebits
