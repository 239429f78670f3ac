// Both GEMM twins, through the public run().
#include <fmt/core.h>

#include <algorithm>

#include "numerics/tensor_core.hpp"
#include "reference/dense.hpp"
#include "reference/fp8.hpp"
#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"
#include "support/tensor_file.hpp"
#include "support/tensors.hpp"
#include "support/vectors.hpp"

namespace samebits::testing {
namespace {

// The arguments of either GEMM. The scales are passed only with e4m3 operands.
struct Call {
  TensorView a;
  TensorView a_scale;
  TensorView b;
  TensorView b_scale;
  std::optional<TensorView> bias;

  void into(const TensorView& out) const {
    if (a.dtype == DType::e4m3) {
      run(Fp8Gemm{.a = a, .a_scale = a_scale, .b = b, .b_scale = b_scale, .out = out, .bias = bias});
    } else {
      run(DenseGemm{.a = a, .b = b, .out = out, .bias = bias});
    }
  }

  [[nodiscard]] Tensor result(DType dtype = DType::f32) const {
    Dims shape = a.shape;
    shape[-1] = b.shape[0];
    Tensor out = poisoned(dtype, shape);
    into(out);
    return out;
  }

  [[nodiscard]] Call rows(std::int64_t first, std::int64_t count) const {
    return {a.slice(0, first, count), a_scale.slice(0, first, count), b, b_scale, bias};
  }

  [[nodiscard]] std::vector<double> in_float64() const {
    const std::vector<double> offsets = bias ? values_of(*bias) : std::vector<double>{};
    if (a.dtype != DType::e4m3) return reference::dense_gemm(values_of(a), values_of(b), b.shape[1], offsets);
    const auto bytes = [](const TensorView& q) {
      return std::span(q.as<const std::uint8_t>(), q.elements());
    };
    return reference::fp8_gemm(bytes(a), values_of(a_scale), bytes(b), values_of(b_scale), b.shape[1],
                               offsets);
  }
};

struct Operands {
  Operands(DType dtype, std::int64_t m, std::int64_t n, std::int64_t k)
      : a(random_tensor(dtype, {m, k}, 1)),
        a_scale(random_tensor(DType::f32, {m, fp8_blocks(k)}, 2)),
        b(random_tensor(dtype, {n, k}, 3)),
        b_scale(random_tensor(DType::f32, {fp8_blocks(n), fp8_blocks(k)}, 4)) {}

  [[nodiscard]] Call call() const { return {a, a_scale, b, b_scale}; }

  Tensor a;
  Tensor a_scale;
  Tensor b;
  Tensor b_scale;
};

Tensor narrowed(const std::vector<double>& values, DType dtype, const Dims& shape) {
  return from_values(dtype, shape, {values.begin(), values.end()});
}

TEST(Fp8GemmTwin, EqualsCublasLtAndDeepGemm) {
  for (const auto& path : vector_files("fp8", "gemm_")) {
    SCOPED_TRACE(path.string());
    const TensorFile file(path);
    const Call call{file.at("a"), file.at("a_scale"), file.at("b"), file.at("b_scale")};
    for (const char* name : {"cublaslt_f32", "cublaslt_bf16", "deepgemm_1d1d_f32", "deepgemm_bf16"}) {
      EXPECT_TRUE(same_bits(call.result(file.at(name).dtype), file.at(name))) << name;
    }
    EXPECT_LT(relative_error(values_of(file.at("cublaslt_f32")), call.in_float64()), 1e-3);
  }
}

// The blocks' partial sums are 128 and 256. An epilogue sees only 384 and the same two scales.
TEST(Fp8GemmTwin, ScalesEachBlockOfK) {
  std::vector<float> weights(256, 1.0F);
  std::fill(weights.begin() + 128, weights.end(), 2.0F);
  const Tensor a = from_values(DType::e4m3, {1, 256}, std::vector(256, 1.0F));
  const Tensor b = from_values(DType::e4m3, {1, 256}, weights);
  const Tensor ones = from_values(DType::f32, {1, 2}, {1, 1});
  const Tensor rising = from_values(DType::f32, {1, 2}, {0.25, 0.5});
  const Tensor falling = from_values(DType::f32, {1, 2}, {0.5, 0.25});
  const auto result = [&](const Tensor& a_scale, const Tensor& b_scale) {
    return values_of(Call{a, a_scale, b, b_scale}.result()).at(0);
  };
  EXPECT_EQ(result(rising, ones), 160);
  EXPECT_EQ(result(ones, rising), 160);
  EXPECT_EQ(result(falling, ones), 128);
  EXPECT_EQ(result(ones, falling), 128);
}

TEST(Fp8GemmTwin, RefusesWrongScales) {
  const Operands operands(DType::e4m3, 2, 200, 300);
  const auto refused = [&](TensorView Call::*argument, const TensorView& value, const char* words) {
    Call call = operands.call();
    call.*argument = value;
    return refuses([&] { call.into(Tensor(DType::f32, {2, 200})); }, words);
  };
  EXPECT_TRUE(refused(&Call::a_scale, Tensor(DType::f32, {2, 2}), "a_scale must have shape [2, 3]"));
  EXPECT_TRUE(refused(&Call::b_scale, Tensor(DType::f32, {1, 3}), "b_scale must have shape [2, 3]"));
  EXPECT_TRUE(refused(&Call::b_scale, Tensor(DType::bf16, {2, 3}), "b_scale must be f32"));
  EXPECT_TRUE(refused(&Call::a_scale, TensorView{}, "a_scale is missing"));
}

template <class T>
void expect_one_chain(DType dtype) {
  constexpr std::int64_t kRows = 3;
  constexpr std::int64_t kColumns = 37;
  constexpr std::int64_t kDepth = 1100;
  const Operands operands(dtype, kRows, kColumns, kDepth);
  const Tensor expected(DType::f32, {kRows, kColumns});
  for (std::int64_t i = 0; i < kRows * kColumns; ++i) {
    expected.as<float>()[i] = tensor_core::chain(0.0F, operands.a.as<T>() + i / kColumns * kDepth,
                                                 operands.b.as<T>() + i % kColumns * kDepth, kDepth);
  }
  EXPECT_TRUE(same_bits(operands.call().result(), expected));
}

TEST(DenseGemmTwin, IsOneTensorCoreChainOverK) {
  expect_one_chain<Bf16>(DType::bf16);
  expect_one_chain<F16>(DType::f16);
}

struct GemmTwin : ::testing::TestWithParam<DType> {
  static double tolerance() { return GetParam() == DType::e4m3 ? 1e-3 : 2e-5; }
};
INSTANTIATE_TEST_SUITE_P(Formats, GemmTwin, ::testing::Values(DType::e4m3, DType::bf16, DType::f16),
                         [](const auto& format) { return std::string(to_string(format.param)); });

TEST_P(GemmTwin, IsCloseToFloat64) {
  for (const auto& [n, k] : {std::pair{256, 1024}, {576, 512}, {128, 3884}, {576, 3884}, {1, 1}, {33, 17}}) {
    const Operands operands(GetParam(), 3, n, k);
    const double error = relative_error(values_of(operands.call().result()), operands.call().in_float64());
    EXPECT_LT(error, tolerance()) << "N = " << n << ", K = " << k;
    RecordProperty(fmt::format("error_n{}_k{}", n, k), fmt::format("{:.2g}", error));
  }
}

TEST_P(GemmTwin, ARowHasTheSameBitsInAnyBatch) {
  const Operands operands(GetParam(), 131, 70, 200);
  const Tensor all = operands.call().result();
  for (const auto& [first, count] : {std::pair{0, 1}, {127, 2}, {130, 1}, {3, 128}}) {
    EXPECT_TRUE(same_bits(operands.call().rows(first, count).result(), all.view().slice(0, first, count)));
  }
}

TEST_P(GemmTwin, FlattensLeadingAxes) {
  const Operands operands(GetParam(), 6, 40, 200);
  Call call = operands.call();
  call.a = call.a.reshape({2, 3, 200});
  call.a_scale = call.a_scale.reshape({2, 3, 2});
  EXPECT_TRUE(same_bits(call.result(), operands.call().result().view().reshape({2, 3, 40})));
}

TEST_P(GemmTwin, AddsTheBiasInF32AndNarrowsOnce) {
  constexpr std::int64_t kColumns = 150;
  const Operands operands(GetParam(), 4, kColumns, 200);
  const std::vector<double> plain = values_of(operands.call().result());
  for (const DType out_dtype : {DType::f32, DType::bf16, DType::f16}) {
    Call call = operands.call();
    EXPECT_TRUE(same_bits(call.result(out_dtype), narrowed(plain, out_dtype, {4, kColumns})));
    for (const DType bias_dtype : {DType::f32, DType::bf16, DType::f16}) {
      const Tensor bias = random_tensor(bias_dtype, {kColumns}, 5, 10.0F);
      const std::vector<double> offsets = values_of(bias);
      std::vector<double> sums = plain;
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += offsets[i % kColumns];
      call.bias = bias.view();
      EXPECT_TRUE(same_bits(call.result(out_dtype), narrowed(sums, out_dtype, {4, kColumns})));
      EXPECT_LT(relative_error(values_of(call.result()), call.in_float64()), tolerance());
    }
  }
}

TEST_P(GemmTwin, TakesUnalignedViewsWithRowGaps) {
  const Operands operands(GetParam(), 5, 150, 203);
  std::vector<Tensor> buffers;
  const auto among_nans = [&](const TensorView& packed) {
    buffers.push_back(poisoned(packed.dtype, {packed.shape[0], packed.shape[1] + 4}));
    const TensorView view = buffers.back().view().slice(1, 1, packed.shape[1]);
    copy(packed, view);
    return view;
  };
  const Call call{among_nans(operands.a), among_nans(operands.a_scale), among_nans(operands.b),
                  among_nans(operands.b_scale)};
  const Tensor out = poisoned(DType::f32, {5, 154});
  call.into(out.view().slice(1, 1, 150));
  among_nans(operands.call().result());
  EXPECT_TRUE(same_bits(out, buffers.back()));
}

TEST_P(GemmTwin, TakesZeroRowsWithNullPointers) {
  const Operands operands(GetParam(), 1, 40, 200);
  Call call = operands.call();
  call.a = TensorView::packed(nullptr, GetParam(), {0, 200});
  call.a_scale = TensorView::packed(nullptr, DType::f32, {0, 2});
  EXPECT_NO_THROW(call.into(TensorView::packed(nullptr, DType::f32, {0, 40})));
}

TEST_P(GemmTwin, ANanStaysInItsRowOrColumn) {
  const Operands operands(GetParam(), 4, 40, 300);
  const Tensor expected = operands.call().result();
  fill_bytes(operands.a.view().slice(0, 2, 1).slice(1, 130, 1), 0xFF);
  fill_bytes(operands.b.view().slice(0, 9, 1).slice(1, 299, 1), 0xFF);
  for (int i = 0; i < 4 * 40; ++i) {
    if (i / 40 == 2 || i % 40 == 9) expected.as<float>()[i] = float_from_bits(kNanF32);
  }
  EXPECT_TRUE(same_bits(operands.call().result(), expected));
}

TEST_P(GemmTwin, RefusesBadArgumentsByName) {
  const Operands operands(GetParam(), 2, 40, 200);
  const Tensor good_out(DType::f32, {2, 40});
  const auto with_b = [&](const TensorView& b) {
    return [&, b] { Call{operands.a, operands.a_scale, b, operands.b_scale}.into(good_out); };
  };
  const auto with_out = [&](const TensorView& out) { return [&, out] { operands.call().into(out); }; };
  TensorView transposed = operands.b;
  transposed.strides = {1, 40};
  EXPECT_TRUE(refuses(with_b(Tensor(GetParam(), {40, 199})), "b has K = 199"));
  EXPECT_TRUE(refuses(with_b(Tensor(DType::f32, {40, 200})), "b must be"));
  EXPECT_TRUE(refuses(with_b(transposed), "b must be evenly spaced, contiguous rows"));
  EXPECT_TRUE(refuses(with_out(Tensor(DType::f32, {2, 41})), "out must have shape [2, 40]"));
  EXPECT_TRUE(refuses(with_out(Tensor(DType::e4m3, {2, 40})), "out must be"));
  EXPECT_TRUE(refuses(with_out(TensorView::packed(operands.b.view().data, DType::f32, {2, 40})),
                      "out must not overlap b"));
  const Tensor bias(DType::f32, {39});
  Call call = operands.call();
  call.bias = bias.view();
  EXPECT_TRUE(refuses([&] { call.into(good_out); }, "bias must have shape [40]"));
}

}  // namespace
}  // namespace samebits::testing
