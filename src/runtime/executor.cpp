#include "runtime/executor.hpp"

#include <algorithm>

namespace samebits {

void Executor::execute(const AnyOp& any) {
  for (const auto& hook : hooks_) hook->before_op();
  const Plan planned = any.plan(any.op, {.numerics = numerics_});
  reserve(planned.workspace_bytes);
  any.run(any.op, {.stream = stream_,
                   .workspace = {workspace_.as<std::byte>(), reserved_},
                   .variant = planned.variant,
                   .numerics = numerics_,
                   .follows_small_kernel = true});
  variants_.emplace(any.name, planned.variant);
}

void Executor::reserve(std::size_t bytes) {
  if (bytes <= reserved_) return;
  // Attention asks for a little more at each step, and growing waits for the GPU.
  const std::size_t roomy = bytes + std::min<std::size_t>(bytes / 2, 1 << 25);
  synchronize(device_, stream_);
  reserved_ = 0;
  workspace_ = {};
  workspace_ = Tensor(DType::u8, {static_cast<std::int64_t>(roomy)}, device_);
  reserved_ = roomy;
}

}  // namespace samebits
