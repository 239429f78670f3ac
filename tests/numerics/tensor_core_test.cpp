#include "numerics/tensor_core.hpp"

#include <fmt/core.h>

#include <array>
#include <random>
#include <vector>

#include "support/tensor_file.hpp"
#include "support/tensors.hpp"
#include "support/vectors.hpp"

namespace samebits::testing {
namespace {

using tensor_core::chain;
using tensor_core::chains;
using tensor_core::instruction_sets;
using tensor_core::InstructionSet;
using tensor_core::Rows;

template <class T>
void scalar_chains(Rows<T> a, Rows<T> b, std::int64_t k, float* sums, std::int64_t stride) {
  for (std::int64_t i = 0; i < a.count; ++i) {
    for (std::int64_t j = 0; j < b.count; ++j) {
      sums[i * stride + j] = chain(sums[i * stride + j], a.row(i), b.row(j), k);
    }
  }
}

// Holds every instruction set to the scalar form, on `start` and the gaps between its rows.
template <class T>
void expect_same_as_scalar(Rows<T> a, Rows<T> b, std::int64_t k, const TensorView& start) {
  const Tensor expected = Tensor::copy_of(start, Device::cpu());
  scalar_chains(a, b, k, expected.as<float>(), start.shape[1]);
  for (const InstructionSet set : instruction_sets()) {
    const Tensor got = Tensor::copy_of(start, Device::cpu());
    chains(a, b, k, got.as<float>(), start.shape[1], set);
    EXPECT_TRUE(same_bits(got, expected)) << to_string(set);
  }
}

template <class T>
struct TensorCore : ::testing::Test {
  static constexpr const char* kName = sizeof(T) == 1 ? "e4m3" : (std::is_same_v<T, F16> ? "f16" : "bf16");
};
using Formats = ::testing::Types<F16, Bf16, E4m3>;
TYPED_TEST_SUITE(TensorCore, Formats);

TYPED_TEST(TensorCore, EveryFormMatchesTheH100) {
  using T = TypeParam;
  for (const auto& path : vector_files("tensor-core", TestFixture::kName)) {
    const TensorFile file(path);
    const Dims shape = file.at("d").shape;
    const std::int64_t k = file.at("a").shape[2];
    ASSERT_GT(shape[0], 0);
    for (std::int64_t index = 0; index < shape[0]; ++index) {
      SCOPED_TRACE(fmt::format("{}, case {}", path.string(), index));
      const auto part = [&](const char* name) {
        const TensorView& all = file.at(name);
        return all.slice(0, index, 1).reshape({all.shape[1], all.shape[2]});
      };
      const Rows<T> a{static_cast<const T*>(part("a").data), shape[1], k};
      const Rows<T> b{static_cast<const T*>(part("b").data), shape[2], k};
      const Tensor scalar = Tensor::copy_of(part("c"), Device::cpu());
      scalar_chains(a, b, k, scalar.as<float>(), shape[2]);
      EXPECT_TRUE(same_bits(scalar, part("d")));
      expect_same_as_scalar(a, b, k, part("c"));
    }
  }
}

// Bit patterns with exponent fields in a random window, which is often at an end of the range, with random
// shares of zeros and of full mantissas, and sometimes with one sign or a few infinities and NaNs.
std::vector<std::uint32_t> nasty_bits(std::mt19937& random, std::int64_t count, int width,
                                      int mantissa_bits) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const int fields = 1 << (width - 1 - mantissa_bits);
  const int centre =
      std::array{0, fields - 2, fields / 2, fields / 2, below(fields), below(fields)}[below(6)];
  const int spread = std::array{1, 1, 3, 8, 30, fields}[below(6)];
  const int zero_percent = std::array{0, 0, 0, 50, 95, 100}[below(6)];
  const int full_percent = std::array{0, 0, 50, 100}[below(4)];
  const bool one_sign = below(3) == 0;
  const bool has_wild = below(6) == 0;
  const std::uint32_t mantissa_mask = (1U << mantissa_bits) - 1;
  std::vector<std::uint32_t> values(count);
  for (std::uint32_t& bits : values) {
    const std::uint32_t field = std::clamp(centre + below(spread) - spread / 2, 0, fields - 2);
    bits = field << mantissa_bits | (below(100) < full_percent ? mantissa_mask : random() & mantissa_mask);
    if (below(100) < zero_percent) bits = 0;
    if (has_wild && below(100) == 0) {
      bits = (fields - 1) << mantissa_bits | std::array{0U, 1U, mantissa_mask}[below(3)];
    }
    if (!one_sign) bits |= (random() & 1U) << (width - 1);
  }
  return values;
}

template <class T>
std::vector<T> nasty_elements(std::mt19937& random, std::int64_t count) {
  const int mantissa_bits = sizeof(T) == 1 ? 3 : (std::is_same_v<T, F16> ? 10 : 7);
  std::vector<T> elements;
  elements.reserve(count);
  for (const std::uint32_t bits : nasty_bits(random, count, 8 * sizeof(T), mantissa_bits)) {
    elements.push_back({static_cast<decltype(T::bits)>(bits)});
  }
  return elements;
}

TYPED_TEST(TensorCore, VectorFormsEqualTheScalarFormOnNastyInputs) {
  using T = TypeParam;
  for (unsigned seed = 0; seed < 1000 && !this->HasFailure(); ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<std::int64_t>(random() % limit); };
    const std::int64_t m = 1 + below(3);
    const std::int64_t n = 1 + below(70);
    const std::int64_t k = 1 + below(seed % 2 == 0 ? 40 : 280);
    const std::int64_t stride = k + below(3);
    SCOPED_TRACE(fmt::format("seed {}: {} x {} x {}", seed, m, n, k));
    const std::vector<T> a = nasty_elements<T>(random, (m - 1) * stride + k);
    const std::vector<T> b = nasty_elements<T>(random, (n - 1) * stride + k);
    const std::vector<std::uint32_t> c = nasty_bits(random, m * (n + 1), 32, 23);
    expect_same_as_scalar<T>({a.data(), m, stride}, {b.data(), n, stride}, k,
                             TensorView::packed(c.data(), DType::f32, {m, n + 1}));
  }
}

TYPED_TEST(TensorCore, VectorFormsDecodeEveryBitPattern) {
  using T = TypeParam;
  constexpr std::int64_t kPatterns = std::int64_t{1} << 8 * sizeof(T);
  constexpr std::int64_t kLength = 4;  // A pattern takes each place in a word in turn.
  const std::vector<T> ones(kLength, narrow<T>(1.0F));
  std::vector<T> patterns(kPatterns * kLength);
  const std::vector<float> zeros(kPatterns);
  for (std::int64_t i = 0; i < kPatterns; ++i) {
    patterns[i * kLength + i / 3 % kLength].bits = static_cast<decltype(T::bits)>(i);
  }
  expect_same_as_scalar<T>({ones.data(), 1, kLength}, {patterns.data(), kPatterns, kLength}, kLength,
                           TensorView::packed(zeros.data(), DType::f32, {1, kPatterns}));
}

// The largest significands give the largest sum in aligned units: past 2^31 in the 16-bit formats.
TYPED_TEST(TensorCore, TheLargestSumDoesNotWrapRound) {
  using T = TypeParam;
  constexpr int kProducts = tensor_core::kRules<T>.products;
  for (const float sign : {1.0F, -1.0F}) {
    const auto below_two = [](float factor) {
      T value = narrow<T>(2 * factor);
      --value.bits;
      return std::vector<T>(kProducts, value);
    };
    const std::vector<T> a = below_two(1);
    const std::vector<T> b = below_two(sign);
    const float c = 1.75F * sign;
    const float exact = c + kProducts * widen(a[0]) * widen(b[0]);
    EXPECT_NEAR(tensor_core::step(c, a.data(), b.data()), exact, 0.01);
    expect_same_as_scalar<T>({a.data(), 1, 0}, {b.data(), 1, 0}, kProducts,
                             from_values(DType::f32, {1, 1}, {c}));
  }
}

}  // namespace
}  // namespace samebits::testing
