#if SAMEBITS_HAS_CUDA
#include "core/pace.hpp"

#include <array>
#include <atomic>

#include "core/launch.cuh"

namespace samebits {
namespace {

double ask_bytes_per_ns(int gpu) {
  constexpr double kReachedShare = 0.93;  // Of the peak, by a long stream of loads.
  int kilohertz = 0;
  int bits = 0;
  cuda_check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, gpu),
             "asking for the memory's clock");
  cuda_check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, gpu),
             "asking for the memory's width");
  return kReachedShare * 2e-6 * kilohertz * bits / 8;
}

}  // namespace

Pace Pace::of(std::size_t bytes) {
  if (DryRun::active() != nullptr) return {};
  static std::array<std::atomic<double>, 64> rates;  // By GPU.
  const int gpu = current_gpu().index;
  if (rates.at(gpu) == 0) rates.at(gpu) = ask_bytes_per_ns(gpu);
  return {rates.at(gpu) > 0 ? static_cast<std::uint32_t>(static_cast<double>(bytes) / rates.at(gpu)) : 0};
}

}  // namespace samebits
#endif
