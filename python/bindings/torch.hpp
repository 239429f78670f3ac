// What the ops need of PyTorch, reached through DLPack so that it is no build dependency. All of it needs the
// GIL.
#pragma once

#include <optional>
#include <string_view>

#include "dlpack.hpp"
#include "samebits/tensor.hpp"

namespace samebits::torch {

const ExchangeApi& exchange_api();

bool is_tensor(nb::handle object);
// A Tensor or a Parameter, and no subclass that might want to see the call.
bool is_plain_tensor(nb::handle object);

// Valid while the tensor lives. Nothing if it has no strided memory, as a meta or sparse tensor.
// A bool tensor reads as u8.
std::optional<TensorView> borrow(nb::handle tensor, std::string_view name);

// A torch.Tensor over a packed view, which keeps `owner` alive.
nb::object lend(const TensorView& view, nb::handle owner);

// Tells autograd that these tensors have changed.
void mark_written(const nb::list& tensors);

// A mode, a transform or a tracer wants to see what this thread does with tensors.
bool is_watched();

Stream current_stream(Device device);

}  // namespace samebits::torch
