#include "samebits/hyper_connections.hpp"

#include "samebits/dense.hpp"
#include "samebits/norm.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

using enum DType;

constexpr std::int64_t kStreams = kHyperStreams;

// The order of mix_of().
enum Operand : std::uint8_t { kX, kNorm, kDown, kUp, kOut, kY, kInjection, kInject };

Buffers operands(std::int64_t rows, std::int64_t width, std::int64_t rank) {
  Buffers all;
  all.push_back(random_tensor(f32, {rows, kStreams, width}, 1));
  all.push_back(random_tensor(f32, {kStreams, width}, 2));
  all.push_back(random_tensor(bf16, {rank, kStreams * width}, 3, 0.1F));
  all.push_back(random_tensor(bf16, {kStreams * width, rank}, 4, 0.5F));
  all.push_back(poisoned(f32, {rows, width}));
  all.push_back(random_tensor(f32, {rows, width}, 5));
  all.push_back(random_tensor(f32, {rows, kStreams}, 6));
  all.push_back(random_tensor(bf16, {kStreams, kStreams * width}, 7, 0.1F));
  return all;
}

// As a model calls it: the injection is replaced in place.
HyperMix mix_of(const Buffers& t) {
  return {t[kX], t[kNorm], t[kDown], t[kUp], t[kOut], t[kY], t[kInjection], t[kInject], t[kInjection]};
}

Tensor product_by_streams(const TensorView& normed, const TensorView& weights) {
  const std::int64_t rows = normed.shape[0];
  const std::int64_t width = normed.shape[2];
  Tensor total(f32, {rows, weights.shape[0]});
  const Tensor part(f32, total.view().shape);
  for (std::int64_t first = 0; first < kStreams * width; first += width) {
    run(DenseGemm{normed.reshape({rows, kStreams * width}).slice(1, first, width),
                  weights.slice(1, first, width), first == 0 ? total : part});
    for (std::int64_t i = 0; first > 0 && i < part.view().elements(); ++i)
      total.as<float>()[i] += part.as<float>()[i];
  }
  return total;
}

TEST(HyperMix, HasTheBitsOfItsSteps) {
  constexpr std::int64_t kRows = 35;
  constexpr std::int64_t kWidth = 192;
  constexpr std::int64_t kRank = 48;
  const Buffers fused = operands(kRows, kWidth, kRank);
  run(mix_of(fused));

  const Buffers t = operands(kRows, kWidth, kRank);
  const Tensor normed(bf16, {kRows, kStreams, kWidth});
  const Tensor low(bf16, {kRows, kRank});
  const Tensor logits(f32, {kRows, kStreams, kWidth});
  run(HyperInject{t[kX], t[kY], t[kInjection]});
  run(RmsNorm{t[kX], t[kNorm], normed});
  run(HyperGates{product_by_streams(normed, t[kDown]), low, product_by_streams(normed, t[kInject]),
                 t[kInjection]});
  run(DenseGemm{low, t[kUp], logits.view().reshape({kRows, kStreams * kWidth})});
  run(HyperMean{logits, normed, t[kOut]});
  for (const Operand written : {kX, kOut, kInjection}) EXPECT_TRUE(same_bits(fused[written], t[written]));
}

TEST(HyperMix, TakesNoRows) {
  const Buffers t = operands(1, 64, 16);
  HyperMix op = mix_of(t);
  for (TensorView* view : {&op.streams, &op.out, &*op.y, &*op.injection, &*op.next_injection}) {
    *view = view->slice(0, 0, 0);
  }
  run(op);
  EXPECT_TRUE(same_bits(t[kOut], poisoned(f32, {1, 64})));
}

TEST(HyperMix, RefusesBadCalls) {
  const Buffers t = operands(3, 128, 32);
  const auto refuses_with = [&](const std::function<void(HyperMix&)>& change, const std::string& words) {
    HyperMix op = mix_of(t);
    change(op);
    EXPECT_TRUE(refuses([&] { run(op); }, words));
  };
  refuses_with([](HyperMix& op) { op.y.reset(); }, "y and injection must both be given");
  refuses_with([](HyperMix& op) { op.inject.reset(); }, "inject and next_injection must both be given");
  refuses_with([](HyperMix& op) { op.streams = op.streams.slice(1, 0, 2); }, "streams");
  refuses_with([](HyperMix& op) { op.streams = op.streams.slice(2, 0, 64); },
               "each row of streams must be packed");
  refuses_with([](HyperMix& op) { op.up.dtype = f16; }, "up");
  refuses_with([](HyperMix& op) { op.out = *op.y; }, "out must not overlap y");
  refuses_with([](HyperMix& op) { op.epsilon = -1; }, "epsilon");
  EXPECT_TRUE(refuses([] { run(mix_of(operands(1, 72, 16))); }, "a multiple of 64 up to 4096, not 72"));
  EXPECT_TRUE(refuses([] { run(mix_of(operands(1, 64, 336))); }, "a multiple of 16 up to 320, not 336"));
}

TEST(HyperSteps, RefuseBadCalls) {
  const Buffers t = operands(3, 64, 16);
  const Tensor odd(f32, {3, kStreams, 12});
  const Tensor wider(f32, {3, 65});
  EXPECT_TRUE(refuses([&] { run(HyperInject{odd, t[kY]}); }, "a multiple of 8, not 12"));
  EXPECT_TRUE(refuses(
      [&] {
        run(HyperInject{t[kX], wider.view().slice(1, 0, 64)});
      },
      "y must have rows aligned"));
  EXPECT_TRUE(refuses([&] { run(HyperGates{t[kY], t[kOut], t[kInjection]}); }, "must both be given"));
  EXPECT_TRUE(refuses([&] { run(HyperMean{t[kX], odd, t[kOut]}); }, "normed"));
}

TEST(HyperMixGpu, MatchesTheTwinInPlaceWithWeightsLoadedEarly) {
  SKIP_WITHOUT_GPU();
  std::set<std::string_view> ran;
  for (const std::int64_t rows : {1, 9, 700}) {
    const Buffers t = operands(rows, 2560, 320);
    expect_kernels_match_twin(
        {t[kX], t[kNorm], t[kDown], t[kUp], t[kOut], t[kY], t[kInjection], t[kInject]},
        [](const Buffers& buffers) {
          HyperMix op = mix_of(buffers);
          op.constant_weights = true;
          return op;
        },
        ran);
  }
  EXPECT_EQ(ran.size(), 5);
}

}  // namespace
}  // namespace samebits::testing
