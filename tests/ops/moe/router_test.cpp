#include "reference/router.hpp"

#include <fmt/core.h>

#include "numerics/gates.hpp"
#include "samebits/router.hpp"
#include "support/on_device.hpp"
#include "support/row_ops.hpp"
#include "support/tensor_file.hpp"
#include "support/vectors.hpp"

namespace samebits::testing {
namespace {

using enum DType;
using enum Scoring;
using Values = std::vector<double>;

// A call whose inputs are copied to a device, and whose outputs are made there.
struct Routed {
  Routed(const Route& inputs, std::int64_t chosen, Device device) : op(inputs) {
    const auto move = [&](TensorView& view) { view = memory.emplace_back(Tensor::copy_of(view, device)); };
    const auto output = [&](DType dtype) {
      return memory.emplace_back(poisoned(dtype, {op.logits.shape[0], chosen}, device)).view();
    };
    move(op.logits);
    if (op.bias) move(*op.bias);
    if (op.padding) move(*op.padding);
    if (op.hash) move(op.hash->table);
    if (op.hash) move(op.hash->token_ids);
    op.weights = output(f32);
    op.ids = output(i32);
    op.token_expert_indices = output(i32);
  }

  Route op;
  std::vector<Tensor> memory;
};

struct Results {
  Values ids;
  Values weights;
  Values token_expert_indices;
};

// Each test runs on the twin, and again on a GPU, where every variant must also give the twin's bits.
class Router : public OnDevice {
 protected:
  static Results route(const Route& inputs, std::int64_t chosen) {
    const Routed twin(inputs, chosen, Device::cpu());
    run(twin.op);
    if (GetParam()) expect_same_on_gpu(twin.op);
    return {values_of(twin.op.ids), values_of(twin.op.weights), values_of(*twin.op.token_expert_indices)};
  }

 private:
  static void expect_same_on_gpu(const Route& twin) {
    const Routed gpu(twin, twin.ids.shape[1], Device::cuda());
    for (const std::string_view variant : variants(gpu.op)) {
      for (const TensorView& view : {gpu.op.ids, gpu.op.weights, *gpu.op.token_expert_indices})
        fill_bytes(view, 0xAB);
      run_now(gpu.op, {.variant = variant});
      EXPECT_TRUE(same_bits(gpu.op.ids, twin.ids)) << variant;
      EXPECT_TRUE(same_bits(gpu.op.weights, twin.weights)) << variant;
      EXPECT_TRUE(same_bits(*gpu.op.token_expert_indices, *twin.token_expert_indices)) << variant;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, Router, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(Gpu, Router, ::testing::Values(true));

void expect_reference(const Results& got, const reference::Router& router, const TensorView& logits) {
  for (std::int64_t row = 0; row < logits.shape[0]; ++row) {
    const Values values = values_of(logits.slice(0, row, 1));
    const reference::Routes exact = reference::route(router, values);
    const double bound = reference::route_bound(router, values, exact);
    for (int slot = 0; slot < router.chosen; ++slot) {
      const std::int64_t at = row * router.chosen + slot;
      ASSERT_EQ(got.ids[at], exact.ids[slot]) << "row " << row << ", slot " << slot;
      ASSERT_NEAR(got.weights[at], exact.weights[slot], exact.weights[slot] * bound + 1e-37)
          << "row " << row << ", slot " << slot;
    }
  }
}

// All 16 experts are chosen, so each row is sorted. An encoding meets its neighbours, far encodings of both
// signs, and itself.
TEST_P(Router, OrdersEveryEncodingOf16Bits) {
  constexpr std::int64_t kEncodings = 0x10000;
  constexpr std::int64_t kRows = kEncodings / 4;
  for (const DType dtype : {f16, bf16}) {
    const Tensor logits(dtype, {kRows, 16});
    for (std::int64_t i = 0; i < kRows * 16; ++i) {
      const std::int64_t near = i / 16 * 4 + i * 5 % 8;
      logits.as<std::uint16_t>()[i] = i % 16 < 11   ? near
                                      : i % 16 < 14 ? near ^ 0x8000
                                                    : near * 20011 & 0xBFFF;
    }
    expect_reference(route({logits}, 16), {16}, logits);
  }
}

// Above, an encoding that makes its row invalid is never the only one there.
TEST_P(Router, FindsEveryNonFiniteEncodingAlone) {
  for (const auto& [dtype, infinity] : {std::pair(f16, 0x7C00), std::pair(bf16, 0x7F80)}) {
    const std::int64_t rows = 2 * (0x8000 - infinity);
    const Tensor logits = random_tensor(dtype, {rows, 24}, 2);
    for (std::int64_t row = 0; row < rows; ++row)
      logits.as<std::uint16_t>()[row * 24 + row % 24] = infinity + row / 2 + row % 2 * 0x8000;
    expect_reference(route({logits}, 3), {3}, logits);
  }
}

TEST_P(Router, OrdersF32LogitsByTheirLastBit) {
  for (const std::int64_t experts : {256, 512, 1024}) {
    // In row r, two logits that differ in the last bit compete for slot r. Row 8 has them just past the
    // slots.
    const Tensor logits = random_tensor(f32, {9, experts}, 1);
    for (std::int64_t row = 0; row < 9; ++row) {
      float* values = logits.as<float>() + row * experts;
      for (std::int64_t slot = 0; slot < row; ++slot) values[100 + slot] = 6.0F + static_cast<float>(slot);
      values[3] = 5;
      values[experts - 1] = std::nextafter(5.0F, 6.0F);
    }
    expect_reference(route({logits}, 8), {8}, logits);
  }
}

TEST_P(Router, GivesTiesAndSignedZerosToTheLowerIndex) {
  for (const DType dtype : kFloatDTypes) {
    const Tensor logits =
        from_values(dtype, {2, 8}, {-1, -0.0F, 0, -0.0F, -1, 0, -1, -1, 2, 3, 2, 2, 2, 3, 2, 2});
    const Results got = route({logits}, 4);
    EXPECT_EQ(got.ids, (Values{1, 2, 3, 5, 1, 5, 0, 2}));
    EXPECT_EQ(got.weights[0], 0.25);
    EXPECT_EQ(got.token_expert_indices, (Values{0, 2, 4, 6, 1, 3, 5, 7}));
    EXPECT_EQ(route({.logits = logits, .groups = 4, .top_groups = 2}, 3).ids, (Values{1, 2, 3, 1, 5, 0}));
  }
}

TEST_P(Router, OrdersByLogitWhereProbabilitiesUnderflow) {
  const Results got =
      route({from_values(f32, {1, 8}, {-400, -kInfinity, -300, 0, -200, -500, -600, -700})}, 3);
  EXPECT_EQ(got.ids, (Values{3, 4, 2}));
  EXPECT_EQ(got.weights, (Values{1, 0, 0}));
  EXPECT_EQ(route({.logits = from_values(f32, {1, 2}, {-300, -200}), .scoring = sigmoid}, 2).weights,
            (Values{0, 0}));
}

TEST_P(Router, GivesInvalidAndPaddingRowsFixedIds) {
  const std::array<std::uint8_t, 6> flags{0, 0, 0, 1, 255, 0};
  const Tensor bias = from_values(f32, {8}, std::vector(8, 0.5F));
  for (const DType dtype : kFloatDTypes) {
    const Tensor logits = from_values(dtype, {6, 8}, std::vector(48, -kInfinity));
    for (const auto& [at, value] :
         {std::pair(7, -kNan), {6, 1.0F}, {13, kInfinity}, {24, 1.0F}, {32, kNan}, {47, 30.0F}})
      set_value(logits, at, value);
    for (const Scoring scoring : {softmax, sigmoid, sqrt_softplus}) {
      Route op{.logits = logits, .scoring = scoring, .padding = TensorView::packed(flags.data(), u8, {6})};
      for (const bool biased : {false, true}) {
        if (biased) op.bias = bias;
        const Results got = route(op, 2);
        EXPECT_EQ(got.ids, (Values{0, 1, 0, 1, 0, 1, -1, -1, -1, -1, 7, 0}));
        EXPECT_EQ(got.weights, (Values{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0}));
      }
    }
  }
}

TEST_P(Router, KeepsTheBiasOutOfTheWeights) {
  const Tensor logits = from_values(f32, {1, 8}, std::vector(8, 0.0F));
  // Closed groups stay below negative scores, and even below a bias of minus infinity.
  const Tensor bias = from_values(f32, {8}, {-9, -9, -9, -9, -kInfinity, -3, -2, -kInfinity});
  const Results got = route({logits, {}, {}, sigmoid, false, 3, bias, 2, 1}, 3);
  EXPECT_EQ(got.ids, (Values{6, 5, 4}));
  EXPECT_EQ(got.weights, (Values{1.5, 1.5, 1.5}));
  const Tensor with_nan = from_values(f32, {8}, {0, kInfinity, 0, -kNan, 0, 0, 0, 0});
  EXPECT_EQ(route({.logits = logits, .bias = with_nan}, 3).ids, (Values{3, 1, 0}));
}

TEST_P(Router, SkipsHashesThatAreOutOfRange) {
  const Tensor table = from_integers({3, 1, 4, 2});
  const Tensor tokens = from_integers({0, 1, 2, -1});
  const Results got = route({.logits = from_values(f32, {4, 4}, std::vector(16, 1.0F)),
                             .hash = RouteHash{table.view().reshape({2, 2}), tokens}},
                            2);
  EXPECT_EQ(got.ids, (Values{3, 1, -1, 2, -1, -1, -1, -1}));
  EXPECT_EQ(got.weights, (Values{0.5, 0.5, 0, 1, 0, 0, 0, 0}));
}

// The error of every score, and a GPU's bits for it.
TEST_P(Router, ScoresEveryBf16Logit) {
  const Tensor logits(bf16, {0x10000, 1});
  std::iota(logits.as<std::uint16_t>(), logits.as<std::uint16_t>() + 0x10000, 0);
  for (const Scoring scoring : {sigmoid, sqrt_softplus}) {
    const Values got = route({.logits = logits, .scoring = scoring, .renormalize = false}, 1).weights;
    for (std::uint32_t bits = 0; bits < 0x10000; ++bits) {
      const float x = float_from_bits(bits << 16);
      const double exact = std::isfinite(x) ? reference::router_scores(scoring, {x})[0] : 0;
      ASSERT_NEAR(got[bits], exact, x > -87 ? 5 * kF32Roundoff * exact : 1e-20) << x;
    }
  }
}

TEST_P(Router, MatchesTransformers) {
  SKIP_WITHOUT_FURTHER_VECTORS();
  const std::vector<std::pair<std::string, Route>> kinds{
      {"softmax_renorm_e512_k10", {}},
      {"softmax_renorm_e256_k8", {}},
      {"topk_softmax_e128_k4", {}},
      {"softmax_e128_k8", {.renormalize = false}},
      {"softmax_grouped_e160_k6", {.renormalize = false, .scale = 16, .groups = 8, .top_groups = 3}},
      {"sigmoid_grouped_e256_k8", {.scoring = sigmoid, .scale = 2.5F, .groups = 8, .top_groups = 4}},
      {"sigmoid_e384_k8", {.scoring = sigmoid, .scale = 2.827F}},
      {"sqrtsoftplus_e256_k6", {.scoring = sqrt_softplus, .scale = 1.5F}},
      {"sqrtsoftplus_hash_e256_k6", {.scoring = sqrt_softplus, .scale = 1.5F}},
      {"topk_sigmoid_e16_k1", {.scoring = sigmoid, .renormalize = false}}};
  for (auto [name, op] : kinds) {
    SCOPED_TRACE(name);
    const TensorFile file(further_vectors() / "router" / (name + ".safetensors"));
    op.logits = file.at("logits");
    if (file.contains("bias")) op.bias = file.at("bias");
    if (file.contains("tid2eid")) op.hash = {file.at("tid2eid"), file.at("token_ids")};
    // transformers' own lists have no defined order, except for a hash.
    const std::string suffix = op.hash ? "" : "_canonical";
    const Results got = route(op, file.at("ids").shape[1]);
    EXPECT_EQ(got.ids, values_of(file.at("ids" + suffix)));
    EXPECT_LT(worst_relative_error(got.weights, values_of(file.at("weights" + suffix))), 5e-7);
  }
}

TEST_P(Router, TakesNoRows) { EXPECT_TRUE(route({Tensor(bf16, {0, 8})}, 2).ids.empty()); }

TEST(Elementary, SoftplusErrors) {
  double worst = 0;
  for (std::uint64_t bits = 0; bits <= 0xFFFFFFFF; bits += 2039) {
    const float x = float_from_bits(bits);
    if (!std::isfinite(x) || x < -87) continue;
    const double exact = x > 40 ? x : std::log1p(std::exp(double{x}));
    const double ulps = std::ldexp(std::abs(elementary::softplus(x) - exact), 23 - std::ilogb(exact));
    ASSERT_LT(ulps, 3) << x;
    worst = std::max(worst, ulps);
  }
  fmt::print("softplus, ulp: {:.3g}\n", worst);
  EXPECT_EQ(bits_of(elementary::softplus(-kNan)), kNanF32);
}

TEST(RouterChecks, NameTheCause) {
  const Tensor floats(f32, {2, 1032});
  const Tensor integers(i32, {2, 32});
  const auto of_floats = [&](std::int64_t first, std::int64_t count) {
    return floats.view().slice(1, first, count);
  };
  const auto of_integers = [&](std::int64_t first, std::int64_t count) {
    return integers.view().slice(1, first, count);
  };
  const Route good{of_floats(0, 8), of_floats(8, 3), of_integers(0, 3)};
  const Tensor bias(f32, {8});
  const Tensor tokens(i32, {2});
  const RouteHash hash{of_integers(3, 3), tokens};
  EXPECT_NO_THROW(plan(good));
  const auto expect_refusal = [&](const char* words, const std::function<void(Route&)>& spoil) {
    Route op = good;
    spoil(op);
    EXPECT_TRUE(refuses([&] { run(op); }, words));
  };
  expect_refusal("logits must be f32", [&](Route& op) { op.logits = integers; });
  expect_refusal("1 to 1024 experts, not 1025", [&](Route& op) { op.logits = of_floats(0, 1025); });
  expect_refusal("1 to 1024 experts, not 0", [&](Route& op) { op.logits = of_floats(0, 0); });
  expect_refusal("1 to 16 columns, not 17", [&](Route& op) { op.ids = of_integers(0, 17); });
  expect_refusal("only 2 experts", [&](Route& op) { op.logits = of_floats(0, 2); });
  expect_refusal("only 2 experts", [](Route& op) { op.groups = 4; });
  expect_refusal("ids must have shape [2, 3]", [](Route& op) { op.ids = op.ids.slice(0, 0, 1); });
  expect_refusal("weights must have shape", [&](Route& op) { op.weights = of_floats(8, 4); });
  expect_refusal("weights must not overlap logits", [&](Route& op) { op.weights = of_floats(7, 3); });
  expect_refusal("no scoring 3", [](Route& op) { op.scoring = Scoring{3}; });
  expect_refusal("scale must be finite", [](Route& op) { op.scale = kNan; });
  expect_refusal("divide the 8 experts, not 3", [](Route& op) { op.groups = 3; });
  expect_refusal("groups must be from 1 to 32", [](Route& op) { op.groups = 0; });
  expect_refusal("top_groups must be from 1 to 1", [](Route& op) { op.top_groups = 2; });
  expect_refusal("bias must have shape [8]", [&](Route& op) { op.bias = bias.view().slice(0, 0, 7); });
  expect_refusal("at least 2 experts each",
                 [&](Route& op) { op = {op.logits, op.weights, op.ids, sigmoid, true, 1, bias, 8, 4}; });
  expect_refusal("padding must be u8", [&](Route& op) { op.padding = tokens; });
  expect_refusal("takes no bias", [&](Route& op) {
    op.hash = hash;
    op.bias = bias;
  });
  expect_refusal("hash.table must have shape", [&](Route& op) { op.hash = {of_integers(3, 4), tokens}; });
  expect_refusal("ids must not overlap hash.table", [&](Route& op) { op.hash = {op.ids, tokens}; });
  expect_refusal("token_expert_indices must not overlap ids",
                 [](Route& op) { op.token_expert_indices = op.ids; });
}

}  // namespace
}  // namespace samebits::testing
