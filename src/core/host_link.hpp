// Memory on the host that a device can copy to and from while the host goes on.
#pragma once

#include <cstddef>
#include <memory>

#include "samebits/tensor.hpp"

namespace samebits {

// Page-locked if the device is a GPU.
class HostBuffer {
 public:
  explicit HostBuffer(Device device) : device_(device) {}

  // A packed view of its start. It grows if it must, which loses the content and waits for the GPU.
  TensorView view(DType dtype, const Dims& shape);

 private:
  Device device_;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

// As copy(), for views of one shape and dtype, but it does not wait. A side on the CPU lies in a HostBuffer.
void queue_copy(const TensorView& source, const TensorView& target, Stream stream);

}  // namespace samebits
