#include <fmt/core.h>

#include <cmath>
#include <filesystem>

#include "ops/gemm/exl3/layer.hpp"
#include "ops/rowwise/activation/order.hpp"
#include "samebits/moe.hpp"
#include "support/on_device.hpp"
#include "support/vectors.hpp"

namespace samebits::testing {
namespace {

using enum DType;
using enum Exl3Codebook;

// Gate, up and down of one piece after another.
struct Layers {
  std::vector<Exl3Layer> all;

  void add_random(std::int64_t hidden, std::int64_t intermediate, std::array<double, 3> bits,
                  Exl3Codebook codebook = mul1) {
    all.push_back(Exl3Layer::random(hidden, intermediate, bits[0], codebook, 0.02F, all.size()));
    all.push_back(Exl3Layer::random(hidden, intermediate, bits[1], codebook, 0.005F, all.size()));
    all.push_back(Exl3Layer::random(intermediate, hidden, bits[2], codebook, 0.3F, all.size()));
  }

  [[nodiscard]] Exl3Experts gather(Device device, int pieces = 1) const {
    const auto view = [&](std::size_t index) {
      const Exl3Linear op = all[index].op({}, {});
      return samebits::Exl3Layer{op.trellis, op.suh, op.svh, op.codebook, op.bias};
    };
    std::vector<Exl3Expert> experts;
    for (std::size_t i = 0; i < all.size(); i += 3) experts.push_back({view(i), view(i + 1), view(i + 2)});
    return {experts, device, pieces};
  }
};

// A call's tensors, with every capture.
class Batch {
 public:
  Batch(const TensorView& x, const TensorView& ids, const TensorView& weights, const Exl3ExpertViews& experts)
      : experts_(experts) {
    const Device device = experts.table.device;
    for (const TensorView& view : {x, ids, weights}) tensors_.push_back(Tensor::copy_of(view, device));
    tensors_.push_back(poisoned(f32, x.shape, device));
    const std::int64_t intermediate = experts.intermediate_scales.shape[2];
    for (const std::int64_t width : {2 * intermediate, intermediate, x.shape[1]})
      tensors_.push_back(poisoned(f32, {x.shape[0], ids.shape[1] * experts.pieces, width}, device));
  }

  [[nodiscard]] Exl3Moe op(std::int64_t first, std::int64_t count) const {
    const auto rows = [&](std::size_t index) { return tensors_[index].view().slice(0, first, count); };
    return {{.x = rows(0),
             .ids = rows(1),
             .weights = rows(2),
             .out = rows(3),
             .captures = {rows(4), rows(5), rows(6)}},
            experts_};
  }
  [[nodiscard]] Exl3Moe op() const { return op(0, tensors_[0].view().shape[0]); }

  // Also poisons the results again.
  void expect_bits_of(const Batch& other, std::string_view what) const {
    for (std::size_t i = 3; i < tensors_.size(); ++i) {
      EXPECT_TRUE(same_bits(tensors_[i], other.tensors_[i]))
          << what << ": " << std::array{"out", "fc1", "activated", "fc2"}.at(i - 3);
      fill_bytes(tensors_[i], contract::kPoison);
    }
  }

 private:
  std::vector<Tensor> tensors_;
  Exl3ExpertViews experts_;
};

Tensor cycling_ids(std::int64_t tokens, std::int64_t top, int experts) {
  Tensor ids(i32, {tokens, top});
  for (int i = 0; i < tokens * top; ++i) ids.as<std::int32_t>()[i] = (i + i / 5) % experts;
  return ids;
}

class Exl3MoeOn : public OnDevice {};
INSTANTIATE_TEST_SUITE_P(Exl3MoeTwin, Exl3MoeOn, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(Exl3MoeGpu, Exl3MoeOn, ::testing::Values(true));

TEST_P(Exl3MoeOn, IsCloseToExllamav3) {
  SKIP_WITHOUT_FURTHER_VECTORS();
  const TensorFile file(further_vectors() / "exl3/moe.safetensors");
  Layers layers;
  for (int expert = 0; expert < 8; ++expert) {
    for (const char* projection : {"gate", "up", "down"})
      layers.all.push_back(Exl3Layer::stored(file, fmt::format("experts.{}.{}_proj", expert, projection)));
  }
  const std::vector<double> weights = values_of(file.at("topk_weights"));
  const Exl3Experts experts = layers.gather(device());
  const Batch batch(file.at("x"), file.at("topk_ids"),
                    from_values(f32, file.at("topk_ids").shape, {weights.begin(), weights.end()}),
                    experts.views());
  run_now(batch.op());
  for (const char* name : {"y_linear", "y_fused"}) {
    const double error = relative_error(values_of(batch.op().tokens.out), values_of(file.at(name)));
    RecordProperty(name, fmt::format("{:.2e}", error));
    EXPECT_LT(error, 3e-3) << name;
  }
}

TEST_P(Exl3MoeOn, AddsThePiecesOfAnExpertAsLinearLayersWouldGiveThem) {
  constexpr std::int64_t kHidden = 200;
  Layers layers;
  for (const std::int64_t intermediate : {128, 384, 256, 128})
    layers.add_random(256, intermediate, {3, 2.5, 4});
  layers.all[7].bias = random_tensor(bf16, {256}, 4);
  layers.all[11].bias = random_tensor(f16, {256}, 5);
  const Tensor x = random_tensor(bf16, {1, kHidden}, 3);
  const std::array ids{2, 1, 0};
  const std::array weights{contract::kNan, 0.7F, 0.2F};

  std::vector<float> expected(kHidden);
  for (const std::size_t piece : {2, 3, 0, 1}) {
    const std::int64_t width = layers.all[3 * piece].svh.view().elements();
    const Tensor gate = layers.all[3 * piece].apply(Device::cpu(), x, width);
    const Tensor up = layers.all[3 * piece + 1].apply(Device::cpu(), x, width);
    for (std::int64_t i = 0; i < width; ++i)
      gate.as<float>()[i] = activate({}, gate.as<float>()[i], up.as<float>()[i]);
    const Tensor down = layers.all[3 * piece + 2].apply(Device::cpu(), gate, kHidden);
    for (std::int64_t i = 0; i < kHidden; ++i)
      expected[i] = std::fma(weights.at(2 - piece / 2), down.as<float>()[i], expected[i]);
  }
  const Exl3Experts experts = layers.gather(device(), 2);
  const Batch batch(x, TensorView::packed(ids.data(), i32, {1, 3}),
                    TensorView::packed(weights.data(), f32, {1, 3}), experts.views());
  run_now(batch.op());
  EXPECT_TRUE(same_bits(batch.op().tokens.out, from_values(f32, {1, kHidden}, expected)));
}

TEST(Exl3MoeGpu, EveryStageEqualsTheTwinAndTokenByTokenCallsAtRealSizes) {
  SKIP_WITHOUT_GPU();
  constexpr std::int64_t kTokens = 104;  // Over 64 routes for each expert.
  for (const auto& [hidden, intermediate, codebook] : {std::tuple{4096, 2048, mul1}, {2048, 512, mcg}}) {
    Layers layers;
    for (const auto& bits : {std::array{3.0, 3.0, 3.0}, {4, 4, 4}, {4, 3, 5}})
      layers.add_random(hidden, intermediate, bits, codebook);
    const Tensor x = random_tensor(bf16, {kTokens, hidden}, 3);
    const Tensor ids = cycling_ids(kTokens, 2, 3);
    const Tensor weights = random_tensor(f32, {kTokens, 2}, 4);
    const Exl3Experts here = layers.gather(Device::cpu());
    const Exl3Experts there = layers.gather(Device::cuda());
    const Batch twin(x, ids, weights, here.views());
    const Batch batch(x, ids, weights, there.views());
    run(twin.op());
    for (const std::string_view variant : variants(batch.op())) {
      run_now(batch.op(), {.variant = variant});
      batch.expect_bits_of(twin, variant);
    }
    for (std::int64_t token = 0; token < kTokens; ++token) run_now(batch.op(token, 1));
    batch.expect_bits_of(twin, "token by token");
  }
}

// A stage of the ring that is refilled too early spoils about one k-block in a million, which no short call
// shows.
TEST(Exl3MoeGpu, LongCallsKeepTheirBits) {
  SKIP_WITHOUT_GPU();
  constexpr std::int64_t kTokens = 3072;
  constexpr std::int64_t kHidden = 4096;
  constexpr int kExperts = 7;
  constexpr int kRepeats = 10;
  Layers layers;
  for (int expert = 0; expert < kExperts; ++expert)
    layers.add_random(kHidden, 2048, {3, 4, 3.0 + expert % 2});
  const Exl3Experts experts = layers.gather(Device::cuda());
  const Tensor x = on_gpu(random_tensor(bf16, {kTokens, kHidden}, 1));
  const Tensor ids = on_gpu(cycling_ids(kTokens, 8, kExperts));
  const Tensor weights = on_gpu(random_tensor(f32, {kTokens, 8}, 2));
  const Tensor out(f16, {kTokens, kHidden}, Device::cuda());
  Exl3Moe op{{x, ids, weights, out}, experts.views()};
  run_now(op);
  const Tensor first = Tensor::copy_of(out, Device::cpu());
  // Whole calls have full tiles, and short parts have the lowest ones.
  for (const auto& [capacity, repeats] : {std::pair{3072, kRepeats}, {24, 1}, {6, 1}}) {
    op.tokens.capacity = capacity;
    for (const std::string_view variant : variants(op)) {
      for (int repeat = 0; repeat < repeats; ++repeat) {
        run_now(op, {.variant = variant});
        EXPECT_TRUE(same_bits(out, first)) << variant << " in parts of " << capacity;
      }
    }
  }
}

TEST(Exl3MoeGpu, TheWorkspaceForItsCapacityServesEveryCall) {
  SKIP_WITHOUT_GPU();
  constexpr std::int64_t kTokens = 700;
  constexpr std::int64_t kCapacity = 600;
  Layers layers;
  for (int expert = 0; expert < 3; ++expert) layers.add_random(128, 128, {4, 4, 4});
  const Exl3Experts experts = layers.gather(Device::cuda());
  const Batch batch(random_tensor(f16, {kTokens, 128}, 1), cycling_ids(kTokens, 2, 3),
                    random_tensor(f32, {kTokens, 2}, 2), experts.views());
  const std::size_t planned = plan(batch.op(0, kCapacity)).workspace_bytes;
  for (std::int64_t tokens = 1; tokens <= kTokens; ++tokens) {
    Exl3Moe op = batch.op(0, tokens);
    op.tokens.capacity = kCapacity;
    for (const std::string_view variant : variants(op))
      ASSERT_LE(plan(op, {.variant = variant}).workspace_bytes, planned) << variant << " " << tokens;
  }
}

TEST(Exl3Experts, NameTheLayerThatDoesNotFit) {
  const auto with_last = [](Exl3Layer last, int pieces = 1) {
    Layers layers;
    for (int expert = 0; expert < 4; ++expert) layers.add_random(256, 128, {4, 4, 4});
    layers.all.back() = std::move(last);
    (void)layers.gather(Device::cpu(), pieces);
  };
  const auto down = [](std::int64_t k, double bits = 4, Exl3Codebook codebook = mul1) {
    return Exl3Layer::random(k, 256, bits, codebook);
  };
  EXPECT_NO_THROW(with_last(down(128)));
  EXPECT_TRUE(
      refuses([&] { with_last(down(256)); }, "expert 3, down: it must map 128 inputs to 256 outputs"));
  EXPECT_TRUE(
      refuses([&] { with_last(down(128, 4, mcg), 2); }, "expert 1, piece 1, down: its codebook differs"));
  EXPECT_TRUE(refuses([&] { with_last(down(128, 4.5)); }, "expert 3, down: trellis has shape"));
  EXPECT_TRUE(refuses([&] { with_last(down(128), 3); }, "4 pieces do not make whole experts of 3"));
  EXPECT_TRUE(refuses([&] { with_last(down(128), 0); }, "1 to 8 pieces"));
  EXPECT_TRUE(refuses([] { (void)Layers{}.gather(Device::cpu()); }, "1 to 1024 experts, not 0"));
}

TEST(Exl3MoeChecks, RefuseBadArguments) {
  Layers layers;
  layers.add_random(256, 128, {4, 4, 4});
  const Exl3Experts experts = layers.gather(Device::cpu());
  const Batch batch(random_tensor(f16, {2, 256}, 1), cycling_ids(2, 2, 1), random_tensor(f32, {2, 2}, 2),
                    experts.views());
  const auto refused = [&](void (*spoil)(Exl3Moe&), const std::string& words) {
    Exl3Moe op = batch.op();
    spoil(op);
    return refuses([&] { run(op); }, words);
  };
  EXPECT_NO_THROW(run(batch.op(0, 0)));
  EXPECT_TRUE(refused([](Exl3Moe& op) { op.tokens.x = op.tokens.x.slice(1, 0, 128); },
                      "x must have from 129 to 256"));
  EXPECT_TRUE(refused([](Exl3Moe& op) { op.tokens.out = op.tokens.x; }, "out"));
  EXPECT_TRUE(refused([](Exl3Moe& op) { op.tokens.ids.dtype = f32; }, "ids"));
  EXPECT_TRUE(refused([](Exl3Moe& op) { op.tokens.capacity = 0; }, "capacity must be from 1"));
  EXPECT_TRUE(
      refused([](Exl3Moe& op) { op.tokens.captures.fc1 = op.tokens.captures.activated; }, "captures.fc1"));
  EXPECT_TRUE(refused([](Exl3Moe& op) { op.experts.pieces = 2; }, "divide the table's 1 rows"));
  EXPECT_TRUE(refused([](Exl3Moe& op) { op.experts.max_half_bits = 17; }, "max_half_bits"));
  EXPECT_TRUE(refused([](Exl3Moe& op) { op.experts = {}; }, "trellises"));
}

}  // namespace
}  // namespace samebits::testing
