// Inputs and comparisons shared by the tests of the ops that work on one row at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <set>
#include <string_view>
#include <vector>

#include "numerics/formats.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {

using contract::kF32Roundoff, contract::kFloatDTypes, contract::kInfinity, contract::kNan,
    contract::set_value;

inline Tensor from_integers(const std::vector<std::int32_t>& values) {
  const Dims shape{static_cast<std::int64_t>(values.size())};
  return Tensor::copy_of(TensorView::packed(values.data(), DType::i32, shape), Device::cpu());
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
