// Inputs and comparisons shared by the tests of the ops that work on one row at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <set>
#include <string_view>
#include <vector>

#include "numerics/formats.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {

inline constexpr std::array kFloatDTypes{DType::f32, DType::bf16, DType::f16};
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr double kF32Roundoff = 0x1p-24;

inline Tensor from_integers(const std::vector<std::int32_t>& values) {
  const Dims shape{static_cast<std::int64_t>(values.size())};
  return Tensor::copy_of(TensorView::packed(values.data(), DType::i32, shape), Device::cpu());
}

// Sets an element of a packed CPU tensor by its flat index.
inline void set_value(const TensorView& view, std::int64_t index, float value) {
  store_float(view.data, view.dtype, index, value);
}

// A packed CPU tensor's values, each rounded to `dtype`.
inline Tensor converted(const TensorView& view, DType dtype) {
  const std::vector<double> values = values_of(view);
  return from_values(dtype, view.shape, {values.begin(), values.end()});
}

// The largest |got - expected| / |expected| of any element; NaN if one is NaN.
inline double worst_relative_error(const std::vector<double>& got, const std::vector<double>& expected) {
  EXPECT_EQ(got.size(), expected.size());
  double worst = 0;
  for (std::size_t i = 0; i < expected.size() && !std::isnan(worst); ++i) {
    if (got.at(i) != expected[i]) worst = std::max(std::abs(got[i] / expected[i] - 1), worst);
  }
  return worst;
}

using Buffers = std::vector<Tensor>;

// Runs make_op(buffers) on the twin and on every variant, each on fresh copies of the buffers, and compares
// all of them, so that inputs and the gaps between rows are checked too. Adds the variants to `ran`.
template <class MakeOp>
void expect_kernels_match_twin(std::initializer_list<TensorView> buffers, const MakeOp& make_op,
                               std::set<std::string_view>& ran) {
  const auto copies_on = [&](Device device) {
    Buffers copies;
    for (const TensorView& buffer : buffers) copies.push_back(Tensor::copy_of(buffer, device));
    return copies;
  };
  const Buffers expected = copies_on(Device::cpu());
  run(make_op(expected));
  const Buffers got = copies_on(Device::cuda());
  for (const std::string_view variant : variants(make_op(got))) {
    for (std::size_t i = 0; i < got.size(); ++i) copy(buffers.begin()[i], got[i]);
    run_now(make_op(got), {.variant = variant});
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(same_bits(got[i], expected[i])) << "variant " << variant << ", buffer " << i;
    }
    ran.insert(variant);
  }
}

}  // namespace samebits::testing
