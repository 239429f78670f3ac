#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>
#include <string_view>
#include <utility>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// Runs a model's ops in order on one device, lends them a workspace, and notes the variants that ran.
class Executor {
 public:
  using Variants = std::set<std::pair<std::string_view, std::string_view>>;  // Op and variant.

  // `before_op` may throw, to abandon the work.
  explicit Executor(Device device, Stream stream = nullptr, std::function<void()> before_op = {})
      : device_(device), stream_(stream), before_op_(std::move(before_op)) {}

  template <class Op>
  void operator()(const Op& op) {
    if (before_op_) before_op_();
    const Plan planned = plan(op);
    reserve(planned.workspace_bytes);
    run(op, {.stream = stream_,
             .workspace = {workspace_.as<std::byte>(), reserved_},
             .variant = planned.variant});
    variants_.emplace(Op::kName, planned.variant);
  }

  // Within the device.
  void copy(const TensorView& source, const TensorView& target) const {
    samebits::copy(source, target, stream_);
  }

  [[nodiscard]] const Variants& variants() const { return variants_; }
  // The workspace moves whenever this changes.
  [[nodiscard]] std::size_t workspace_bytes() const { return reserved_; }

 private:
  void reserve(std::size_t bytes) {
    if (bytes <= reserved_) return;
    // Attention asks for a little more at each step, and growing waits for the GPU.
    const std::size_t roomy = bytes + std::min<std::size_t>(bytes / 2, 1 << 25);
    synchronize(device_, stream_);
    reserved_ = 0;
    workspace_ = {};
    workspace_ = Tensor(DType::u8, {static_cast<std::int64_t>(roomy)}, device_);
    reserved_ = roomy;
  }

  Device device_;
  Stream stream_;
  std::function<void()> before_op_;
  Tensor workspace_;
  std::size_t reserved_ = 0;
  Variants variants_;
};

}  // namespace samebits
