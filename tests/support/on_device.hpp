#pragma once

#include "support/tensors.hpp"

namespace samebits::testing {

// Each test runs on the twins, and again on the GPU.
class OnDevice : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) {
      SKIP_WITHOUT_GPU();
    }
  }
  static Device device() { return GetParam() ? Device::cuda() : Device::cpu(); }
  static Tensor there(const TensorView& view) { return Tensor::copy_of(view, device()); }
};

}  // namespace samebits::testing
