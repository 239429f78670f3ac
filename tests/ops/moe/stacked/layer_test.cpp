// Fp8Moe and DenseMoe against the ops that they are made of.
#include "ops/moe/stacked/layer.hpp"

#include <cmath>

#include "numerics/elementary.hpp"
#include "ops/gemm/problem.hpp"
#include "samebits/dense.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

using gemm::member_of;

template <class Op>
class StackedMoeTwin : public ::testing::Test {};
TYPED_TEST_SUITE(StackedMoeTwin, StackedMoeOps);

template <class Op>
class StackedMoeGpu : public ::testing::Test {};
TYPED_TEST_SUITE(StackedMoeGpu, StackedMoeOps);

Tensor linear(const TensorView& x, const StackedWeights& weights, int expert, bool ue8m0) {
  const TensorView weight = member_of(weights.weight, expert);
  const TensorView bias = member_of(weights.bias.value(), expert);
  Tensor out(DType::f32, {weight.shape[0]});
  if (weights.scale) {
    const Tensor q(DType::e4m3, x.shape);
    const Tensor scale(DType::f32, {fp8_blocks(x.shape[0])});
    run(Fp8Quantize{x, q, scale, ue8m0});
    run(Fp8Gemm{q, scale, weight, member_of(*weights.scale, expert), out, bias});
  } else {
    run(DenseGemm{converted(x, weight.dtype), weight, out, bias});
  }
  return out;
}

template <class Op>
void expect_bits_of_separate_ops(const Op& op, bool ue8m0) {
  const MoeTokens& tokens = op.tokens;
  const std::int64_t slots = tokens.ids.shape[1];
  run(op);
  for (std::int64_t token = 0; token < tokens.x.shape[0]; ++token) {
    std::vector<float> sums(tokens.x.shape[1]);
    for (std::int64_t slot = 0; slot < slots; ++slot) {
      const auto captured = [&](const std::optional<TensorView>& capture) {
        return member_of(member_of(capture.value(), token), slot);
      };
      const int expert = tokens.ids.as<std::int32_t>()[token * slots + slot];
      const Tensor gate = linear(member_of(tokens.x, token), op.gate, expert, ue8m0);
      const Tensor up = linear(member_of(tokens.x, token), op.up, expert, ue8m0);
      const std::int64_t width = gate.view().shape[0];
      ASSERT_TRUE(same_bits(captured(tokens.captures.fc1).slice(0, 0, width), gate));
      ASSERT_TRUE(same_bits(captured(tokens.captures.fc1).slice(0, width, width), up));
      run(SwiGlu{gate, up, gate});
      ASSERT_TRUE(same_bits(captured(tokens.captures.activated), gate));
      const Tensor down = linear(gate, op.down, expert, ue8m0);
      if constexpr (std::is_same_v<Op, Fp8Moe>) {
        for (float& value : std::span(down.as<float>(), sums.size())) value = widen(narrow<Bf16>(value));
      }
      ASSERT_TRUE(same_bits(captured(tokens.captures.fc2), down));
      for (std::size_t i = 0; i < sums.size(); ++i)
        sums[i] = std::fma(tokens.weights.as<float>()[token * slots + slot], down.as<float>()[i], sums[i]);
    }
    ASSERT_TRUE(same_bits(member_of(tokens.out, token), from_values(DType::f32, {std::ssize(sums)}, sums)));
  }
}

TYPED_TEST(StackedMoeTwin, ARouteHasTheBitsOfTheSeparateOps) {
  StackedMoe<TypeParam> layer;
  expect_bits_of_separate_ops(layer.op, false);
  if constexpr (StackedMoe<TypeParam>::kFp8) {
    layer.op.ue8m0 = true;
    expect_bits_of_separate_ops(layer.op, true);
  }
}

// One call, whole and in parts, against the twin on one token at a time.
template <class Op>
void expect_token_by_token_results(Device device) {
  const StackedMoe<Op> single;
  for (std::int64_t token = 0; token < single.kTokens; ++token) {
    Op op = single.op;
    auto& [fc1, activated, fc2] = op.tokens.captures;
    for (TensorView* view : {&op.tokens.x, &op.tokens.ids, &op.tokens.weights, &op.tokens.out, &fc1.value(),
                             &activated.value(), &fc2.value()})
      *view = view->slice(0, token, 1);
    run(op);
  }
  for (const std::int64_t capacity : {1, 4, 3072}) {
    StackedMoe<Op> whole(device);
    whole.op.tokens.capacity = capacity;
    run_now(whole.op);
    for (std::size_t i = 0; i < whole.results().size(); ++i)
      EXPECT_TRUE(same_bits(whole.results()[i], single.results()[i]))
          << "capacity " << capacity << ", result " << i;
  }
}

TYPED_TEST(StackedMoeTwin, CapturesEqualThoseOfOneTokenAtATime) {
  expect_token_by_token_results<TypeParam>(Device::cpu());
}

TYPED_TEST(StackedMoeGpu, CapturesEqualThoseOfOneTokenAtATime) {
  SKIP_WITHOUT_GPU();
  expect_token_by_token_results<TypeParam>(Device::cuda());
}

TYPED_TEST(StackedMoeTwin, ASkippedSlotAddsNothingWhateverItsWeight) {
  using Layer = StackedMoe<TypeParam>;
  const Layer skipping;
  const MoeTokens& tokens = skipping.op.tokens;
  for (std::int64_t token = 0; token < Layer::kTokens; ++token) {
    tokens.ids.as<std::int32_t>()[token * Layer::kSlots] = token % 2 == 0 ? -1 : Layer::kExperts;
    tokens.weights.as<float>()[token * Layer::kSlots] = kNan;
  }
  run(skipping.op);

  Layer shorter;
  shorter.op.tokens.captures = {};
  for (TensorView* view : {&shorter.op.tokens.ids, &shorter.op.tokens.weights})
    *view = view->slice(1, 1, Layer::kSlots - 1);
  run(shorter.op);
  EXPECT_TRUE(same_bits(tokens.out, shorter.op.tokens.out));
  for (const auto& capture : {tokens.captures.fc1, tokens.captures.activated, tokens.captures.fc2}) {
    const std::vector<double> values = values_of(capture.value().slice(1, 0, 1));
    EXPECT_EQ(values, std::vector<double>(values.size()));
  }
}

TYPED_TEST(StackedMoeTwin, ASharedExpertIsAddedLast) {
  using Layer = StackedMoe<TypeParam>;
  Layer layer;
  MoeTokens& tokens = layer.op.tokens;
  run(layer.op);
  const std::vector<double> routed = values_of(tokens.out);
  const TensorView shared = layer.random(DType::f32, tokens.out.shape);
  const TensorView gate = layer.random(DType::f32, {Layer::kTokens, 1});
  tokens.shared = shared;
  for (const bool gated : {false, true}) {
    if (gated) tokens.shared_gate = gate;
    run(layer.op);
    std::vector<float> expected(routed.begin(), routed.end());
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const float weight = gated ? elementary::sigmoid(gate.as<float>()[i / Layer::kHidden]) : 1.0F;
      expected[i] = std::fma(weight, shared.as<float>()[i], expected[i]);
    }
    EXPECT_TRUE(same_bits(tokens.out, from_values(DType::f32, tokens.out.shape, expected))) << gated;
  }
}

}  // namespace
}  // namespace samebits::testing
