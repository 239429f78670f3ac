// Making and comparing tensors in tests.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "harness/tensors.hpp"
#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

// A GPU test without a GPU is a skip, never a pass. Without CUDA the rest of the test is compiled away, so it
// may name kernels.
#define SKIP_WITHOUT_GPU()                                                         \
  if (const std::string reason = samebits::why_unusable(samebits::Device::cuda()); \
      !SAMEBITS_HAS_CUDA || !reason.empty())                                       \
  GTEST_SKIP() << reason

namespace samebits::testing {

// A file under tests/data. Tests run from the repository's root.
std::filesystem::path data_path(const std::string& name);

using contract::from_values, contract::poisoned, contract::random_tensor, contract::values_of;

inline Tensor on_gpu(const TensorView& view) { return Tensor::copy_of(view, Device::cuda()); }

// |got - expected| / |expected| in the L2 norm.
double relative_error(const std::vector<double>& got, const std::vector<double>& expected);

// On failure, says how many elements differ and shows the first.
::testing::AssertionResult same_bits(const TensorView& got, const TensorView& expected);
// `call` throws InvalidArgument, and its message contains `words`.
::testing::AssertionResult refuses(const std::function<void()>& call, const std::string& words);

// Runs an op to its end, with a poisoned workspace of the size that it asks for.
template <class Op>
Plan run_now(const Op& op, Launch launch = {}) {
  const Plan planned = plan(op, launch);
  const Tensor workspace =
      poisoned(DType::u8, {static_cast<std::int64_t>(planned.workspace_bytes)}, planned.device);
  launch.workspace = {workspace.as<std::byte>(), planned.workspace_bytes};
  run(op, launch);
  synchronize(planned.device, launch.stream);
  return planned;
}

}  // namespace samebits::testing
