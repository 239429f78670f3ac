// The CUDA runtime as the rest of the host code sees it. A build without CUDA has no usable GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.hpp"
#include "samebits/device.hpp"

namespace samebits {

inline constexpr std::size_t kAllocationAlignment = 256;
inline constexpr std::size_t kMaxSharedBytes = std::size_t{227} * 1024;  // For one block on Hopper.

// Throws DeviceError with why_unusable(device).
void require_usable(Device device);

// Makes a GPU the calling thread's current one for a scope.
class CurrentDevice {
 public:
  explicit CurrentDevice(Device device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  [[maybe_unused]] int previous_ = -1;  // -1: nothing to restore.
};

namespace gpu {

void* allocate(Device device, std::size_t bytes);
void release(void* data) noexcept;
void copy_rows(Device device, const Matrix& source, const Matrix& target, Stream stream);
void fill(Device device, void* data, std::size_t bytes, std::uint8_t value, Stream stream);

}  // namespace gpu
}  // namespace samebits
