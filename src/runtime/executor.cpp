#include "runtime/executor.hpp"

#include <algorithm>

namespace samebits {

void Executor::execute(const AnyOp& any) {
  for (const auto& hook : hooks_) hook->before_op();
  const Plan planned = any.plan(any.op, {.numerics = numerics_});
  reserve(workspace_, planned.workspace_bytes);
  any.run(any.op, {.stream = stream_,
                   .workspace = {workspace_.memory.as<std::byte>(), workspace_.bytes},
                   .variant = planned.variant,
                   .numerics = numerics_,
                   .follows_small_kernel = true});
  variants_.emplace(any.name, planned.variant);
}

bool Executor::meddles_with_outputs() const {
  return std::ranges::any_of(hooks_, &Hook::meddles_with_outputs);
}

void Executor::reserve(Room& room, std::size_t bytes) const {
  if (bytes <= room.bytes) return;
  // Attention asks for a little more at each step, and growing waits for the GPU.
  const std::size_t roomy = bytes + std::min<std::size_t>(bytes / 2, 1 << 25);
  synchronize(device_, stream_);
  room = {};
  room = {Tensor(DType::u8, {static_cast<std::int64_t>(roomy)}, device_), roomy};
}

TensorView Executor::view_in(Room& room, DType dtype, const Dims& shape) const {
  reserve(room, shape.product() * size_of(dtype));
  return TensorView::packed(room.memory.as<std::byte>(), dtype, shape, device_);
}

}  // namespace samebits
