// Memory from PyTorch's allocator. All of it needs the GIL.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "dlpack.hpp"
#include "samebits/tensor.hpp"

namespace samebits::torch {

// The allocator reuses memory in the order of the current stream, and keeps it for a graph that is being
// captured, so a workspace may be dropped as soon as its kernels are queued.
class Workspace {
 public:
  Workspace(Device device, std::size_t bytes);

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  struct Release {
    void operator()(ManagedTensor* tensor) const { tensor->release(tensor); }
  };

  std::byte* allocate_quickly(Device device, std::int64_t bytes);
  std::byte* allocate(Device device, std::int64_t bytes);

  nb::object tensor_;
  std::unique_ptr<ManagedTensor, Release> managed_;
  std::span<std::byte> bytes_;
};

}  // namespace samebits::torch
