// Choosing experts. docs/orders/router.md gives each kind's arithmetic, and the models that use it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

enum class Scoring : std::uint8_t { softmax, sigmoid, sqrt_softplus };

// Each row's k best experts, best first, and their weights.
struct Route {
  static constexpr std::string_view kName = "route";

  TensorView logits;   // [T, E] f32, bf16 or f16
  TensorView weights;  // [T, k] f32, written
  TensorView ids;      // [T, k] i32, written
  Scoring scoring = Scoring::softmax;
  bool renormalize = true;
};

}  // namespace samebits
