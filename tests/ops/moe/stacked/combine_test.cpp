#include "ops/moe/stacked/layer.hpp"
#include "samebits/moe_combine.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

TEST(MoeCombine, HasTheBitsOfTheLayerWhereverTheRowsLie) {
  using Layer = StackedMoe<DenseMoe>;
  constexpr std::int32_t kRoutes = Layer::kTokens * Layer::kSlots;
  Layer layer;
  MoeTokens& tokens = layer.op.tokens;
  tokens.shared = layer.random(DType::bf16, tokens.out.shape);
  tokens.shared_gate = layer.random(DType::f32, {Layer::kTokens, 1});
  tokens.ids.as<std::int32_t>()[4] = -1;
  tokens.weights.as<float>()[4] = kNan;
  run(layer.op);

  const TensorView captured = tokens.captures.fc2.value().reshape({kRoutes, Layer::kHidden});
  const TensorView reversed = layer.blank(captured.shape);
  std::vector<std::int32_t> rows;
  for (std::int32_t route = 0; route < kRoutes; ++route) {
    copy(captured.slice(0, route, 1), reversed.slice(0, kRoutes - 1 - route, 1));
    rows.push_back(route == 4 ? kRoutes : kRoutes - 1 - route);
  }
  const TensorView out = layer.blank(tokens.out.shape);
  run(MoeCombine{reversed, from_integers(rows).view().reshape(tokens.ids.shape), tokens.weights, out,
                 tokens.shared, tokens.shared_gate});
  EXPECT_TRUE(same_bits(out, tokens.out));
}

TEST(MoeCombine, GivesZerosWithoutRoutes) {
  const Tensor out = poisoned(DType::f32, {1, 8});
  run(MoeCombine{Tensor(DType::f32, {0, 8}), from_integers({0}).view().reshape({1, 1}),
                 from_values(DType::f32, {1, 1}, {kNan}), out});
  EXPECT_TRUE(same_bits(out, from_values(DType::f32, {1, 8}, std::vector<float>(8))));
}

TEST(MoeCombine, RefusesBadArguments) {
  const Tensor routes(DType::f32, {4, 24});
  const Tensor rows(DType::i32, {2, 3});
  const Tensor weights(DType::f32, {2, 3});
  const Tensor out(DType::f32, {2, 16});
  const auto refused = [&](void (*change)(MoeCombine&), const std::string& words) {
    MoeCombine op{routes.view().slice(1, 0, 16), rows, weights, out};
    change(op);
    return refuses([&] { run(op); }, words);
  };
  EXPECT_TRUE(refused([](MoeCombine& op) { op.routes.shape[1] = 12; }, "a multiple of 8 columns"));
  EXPECT_TRUE(refused([](MoeCombine& op) { op.routes.strides[0] = 17; }, "16 bytes"));
  EXPECT_TRUE(refused([](MoeCombine& op) { op.rows.shape[1] = 0; }, "1 to 128 columns, not 0"));
  EXPECT_TRUE(refused([](MoeCombine& op) { op.weights.shape[1] = 2; }, "weights must have shape [2, 3]"));
  EXPECT_TRUE(refused([](MoeCombine& op) { op.shared_gate = op.weights; }, "shared_gate needs shared"));
  EXPECT_TRUE(refused([](MoeCombine& op) { op.out.data = op.routes.data; }, "overlap"));
}

TEST(MoeCombineGpu, TakesMoreTokensThanOnePart) {
  SKIP_WITHOUT_GPU();
  constexpr std::int64_t kTokens = 65536 + 5;
  std::vector<std::int32_t> rows(kTokens * 2);
  for (std::size_t i = 0; i < rows.size(); ++i)
    rows[i] = static_cast<std::int32_t>(contract::random_bits(1, i) % 9) - 1;
  std::set<std::string_view> ran;
  expect_kernels_match_twin(
      {random_tensor(DType::f32, {7, 8}, 1), from_integers(rows).view().reshape({kTokens, 2}),
       random_tensor(DType::f32, {kTokens, 2}, 2), poisoned(DType::f32, {kTokens, 8})},
      [](const Buffers& buffers) {
        return MoeCombine{buffers[0], buffers[1], buffers[2], buffers[3]};
      },
      ran);
  EXPECT_FALSE(ran.empty());
}

}  // namespace
}  // namespace samebits::testing
