#pragma once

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
  explicit Executor(Device device, std::function<void()> before_op = {})
      : device_(device), before_op_(std::move(before_op)) {}

  template <class Op>
  void operator()(const Op& op) {
    if (before_op_) before_op_();
    reserve(plan(op).workspace_bytes);
    variants_.emplace(Op::kName, run(op, {.workspace = {workspace_.as<std::byte>(), reserved_}}).variant);
  }

  [[nodiscard]] const Variants& variants() const { return variants_; }

 private:
  void reserve(std::size_t bytes) {
    if (bytes <= reserved_) return;
    // Attention asks for a little more at each step, and growing waits for the GPU.
    const std::size_t roomy = bytes + bytes / 2;
    synchronize(device_);
    workspace_ = Tensor(DType::u8, {static_cast<std::int64_t>(roomy)}, device_);
    reserved_ = roomy;
  }

  Device device_;
  std::function<void()> before_op_;
  Tensor workspace_;
  std::size_t reserved_ = 0;
  Variants variants_;
};

}  // namespace samebits
