// What the ops need of PyTorch, reached through DLPack so that it is no build dependency. All of it needs the
// GIL.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "dlpack.hpp"
#include "samebits/tensor.hpp"

namespace samebits::torch {

bool is_tensor(nb::handle object);
// A Tensor or a Parameter, and no subclass that might want to see the call.
bool is_plain_tensor(nb::handle object);

// Valid while the tensor lives. Nothing if it has no strided memory, as a meta or sparse tensor.
// A bool tensor reads as u8.
std::optional<TensorView> borrow(nb::handle tensor, std::string_view name);

// A torch.Tensor over a packed view on the CPU, which keeps `owner` alive.
nb::object lend(const TensorView& view, nb::handle owner);

// Tells autograd that these tensors have changed.
void mark_written(const nb::list& tensors);

Stream current_stream(Device device);

// Memory from PyTorch's allocator. That reuses it in the order of the current stream, and keeps it for a
// graph that is being captured, so it may be dropped as soon as its kernels are queued.
class Workspace {
 public:
  Workspace(Device device, std::size_t bytes);

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  struct Release {
    void operator()(ManagedTensor* tensor) const { tensor->release(tensor); }
  };

  std::unique_ptr<ManagedTensor, Release> memory_;
  std::span<std::byte> bytes_;
};

}  // namespace samebits::torch
