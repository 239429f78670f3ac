#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

struct CUstream_st;

namespace samebits {

// A cudaStream_t. Null is the default stream; the CPU backend ignores it.
using Stream = CUstream_st*;

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return kind == Kind::cuda; }
  friend constexpr bool operator==(Device, Device) = default;
};

// "cpu" or "cuda:0".
std::string to_string(Device device);

struct GpuInfo {
  std::string name;
  int compute_capability = 0;  // 90 for Hopper.
  int sm_count = 0;
};

// Zero when the library was built without CUDA, or no driver is installed.
int gpu_count();
const GpuInfo& gpu_info(int index);

// Why this build cannot run on `device`; empty when it can.
std::string why_unusable(Device device);

// Waits for everything queued on `stream`.
void synchronize(Device device, Stream stream = nullptr);

}  // namespace samebits
