// A small random Fp8Moe or DenseMoe with ragged sizes, biases and captures, on any device.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "samebits/fp8.hpp"
#include "samebits/moe.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {

template <class Op>
class StackedMoe {
 public:
  static constexpr bool kFp8 = std::is_same_v<Op, Fp8Moe>;
  static constexpr std::int64_t kTokens = 11;
  static constexpr std::int64_t kSlots = 3;
  static constexpr std::int64_t kExperts = 5;
  static constexpr std::int64_t kHidden = 208;
  static constexpr std::int64_t kIntermediate = 144;

  explicit StackedMoe(Device device = Device::cpu()) : device_(device) {
    const Tensor ids(DType::i32, {kTokens, kSlots});
    for (int i = 0; i < kTokens * kSlots; ++i)
      ids.as<std::int32_t>()[i] = static_cast<std::int32_t>(contract::random_bits(1, i) % kExperts);
    op.tokens = {.x = random(DType::bf16, {kTokens, kHidden}),
                 .ids = keep(ids),
                 .weights = random(DType::f32, {kTokens, kSlots}),
                 .out = blank({kTokens, kHidden}),
                 .captures = {blank({kTokens, kSlots, 2 * kIntermediate}),
                              blank({kTokens, kSlots, kIntermediate}), blank({kTokens, kSlots, kHidden})}};
    op.gate = projection(kIntermediate, kHidden);
    op.up = projection(kIntermediate, kHidden);
    op.down = projection(kHidden, kIntermediate);
  }

  TensorView random(DType dtype, const Dims& shape, float deviation = 1) {
    return keep(random_tensor(dtype, shape, tensors_.size(), deviation));
  }
  TensorView blank(const Dims& shape, DType dtype = DType::f32) { return keep(poisoned(dtype, shape)); }

  [[nodiscard]] std::vector<TensorView> results() const {
    const MoeCaptures& captures = op.tokens.captures;
    return {op.tokens.out, captures.fc1.value(), captures.activated.value(), captures.fc2.value()};
  }

  Op op;

 private:
  TensorView keep(const TensorView& view) { return tensors_.emplace_back(Tensor::copy_of(view, device_)); }

  StackedWeights projection(std::int64_t n, std::int64_t k) {
    StackedWeights weights{.weight = kFp8 ? random(DType::e4m3, {kExperts, n, k}, 32)
                                          : random(DType::bf16, {kExperts, n, k}, 0.1F),
                           .bias = random(DType::bf16, {kExperts, n})};
    if (kFp8) weights.scale = random(DType::f32, {kExperts, fp8_blocks(n), fp8_blocks(k)}, 0.003F);
    return weights;
  }

  Device device_;
  std::vector<Tensor> tensors_;
};

using StackedMoeOps = ::testing::Types<Fp8Moe, DenseMoe>;

}  // namespace samebits::testing
