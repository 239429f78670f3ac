#include "samebits/deltanet.hpp"

#include <climits>
#include <numeric>
#include <random>

#include "ops/deltanet/twin.hpp"
#include "samebits/fp8.hpp"
#include "support/on_device.hpp"
#include "support/row_ops.hpp"
#include "support/tensor_file.hpp"

namespace samebits::testing {
namespace {

using enum DType;
using Integers = std::vector<std::int32_t>;

constexpr int kTokens = 110;
constexpr int kDrafts = 5;
constexpr int kDilation = 3;
constexpr std::int64_t kHeads = 6;
constexpr std::int64_t kWidth = kHeads * kDeltaHeadSize;
constexpr std::int64_t kChannels = (2 + kHeads) * kDeltaHeadSize;
constexpr std::int64_t kProjected = kChannels + kWidth + 16;

// One request's rows in a call. Drafts that will be taken back are rows of another text.
struct Step {
  int first, end, settled_before, settled_after;
  int slot = 1;
  int wrong_from = INT_MAX;
};

// A delta net with one key head, and a dilated convolution of the same qkv. Their slots start as NaN.
class Layer {
 public:
  struct Results {
    Tensor net;
    Tensor conv;
  };

  explicit Layer(Device device, DType dtype = bf16, DType result = f32)
      : device_(device), dtype_(dtype), result_(result) {}

  // The views last as long as the layer. `spare` rows at the end belong to no request.
  GatedDeltaNet net_of(const std::vector<Step>& steps, int spare = 0) {
    Integers offsets{0};
    Integers positions;
    std::array<Integers, 3> lists;
    std::vector<int> sources;
    for (const Step& step : steps) {
      for (int position = step.first; position < step.end; ++position) {
        positions.push_back(position);
        sources.push_back(std::abs(position) % kTokens + (position >= step.wrong_from ? kTokens : 0));
      }
      offsets.push_back(static_cast<int>(positions.size()));
      lists[0].push_back(step.slot);
      lists[1].push_back(step.settled_before);
      lists[2].push_back(step.settled_after);
    }
    positions.resize(positions.size() + spare, -1);
    const Tensor rows = poisoned(dtype_, {std::ssize(positions), kProjected});
    for (int row = 0; row < std::ssize(sources); ++row)
      copy(texts_.view().slice(0, sources[row], 1), rows.view().slice(0, row, 1));
    const TensorView projected = keep(rows);
    return {projected.slice(1, 0, kChannels),
            projected.slice(1, kChannels, kWidth),
            projected.slice(1, kChannels + kWidth, kHeads),
            projected.slice(1, kChannels + kWidth + kHeads, kHeads),
            conv_weight_,
            a_log_,
            dt_bias_,
            norm_weight_,
            keep(from_integers(offsets)),
            keep(from_integers(positions)),
            keep(from_integers(lists[0])),
            keep(from_integers(lists[1])),
            keep(from_integers(lists[2])),
            matrices_,
            history_,
            {.out = keep(poisoned(result_, {std::ssize(positions), kWidth}))}};
  }

  CausalConv conv_of(const GatedDeltaNet& net) {
    return {net.qkv,
            conv_weight_,
            net.qo_indptr,
            net.positions,
            net.states,
            conv_history_,
            keep(poisoned(f32, net.qkv.shape)),
            kDilation};
  }

  // Successive calls take the variants in turn.
  Results take(const std::vector<Step>& steps, int spare = 0) {
    const GatedDeltaNet net = net_of(steps, spare);
    const CausalConv conv = conv_of(net);
    const std::vector<std::string_view> names = variants(net);
    run_now(net, {.variant = names[calls_++ % names.size()]});
    run_now(conv);
    return {Tensor::copy_of(net.output.out.value_or(TensorView{}), Device::cpu()),
            Tensor::copy_of(conv.out, Device::cpu())};
  }

  void overwrite(int position, std::int64_t column, float value) {
    set_value(texts_, position * kProjected + column, value);
  }

  [[nodiscard]] Tensor matrices() const { return Tensor::copy_of(matrices_, Device::cpu()); }
  [[nodiscard]] Tensor history() const { return Tensor::copy_of(history_, Device::cpu()); }

 private:
  TensorView keep(const TensorView& view) { return kept_.emplace_back(Tensor::copy_of(view, device_)); }

  Device device_;
  DType dtype_;
  DType result_;
  std::vector<Tensor> kept_;
  std::size_t calls_ = 0;
  Tensor texts_ = random_tensor(dtype_, {std::int64_t{2} * kTokens, kProjected}, 1);
  TensorView conv_weight_ = keep(random_tensor(bf16, {kChannels, kConvTaps}, 2));
  // From a head that never forgets to one whose decay underflows.
  TensorView a_log_ = keep(from_values(f32, {kHeads}, {-30, -4, -1, 1, 3, 9}));
  TensorView dt_bias_ = keep(random_tensor(bf16, {kHeads}, 3));
  TensorView norm_weight_ = keep(random_tensor(bf16, {kDeltaHeadSize}, 4));
  TensorView matrices_ = keep(poisoned(f32, delta_matrices_shape(2, kHeads)));
  TensorView history_ = keep(poisoned(dtype_, delta_history_shape(2, 1, kHeads, kDrafts)));
  TensorView conv_history_ = keep(poisoned(dtype_, conv_history_shape(2, kChannels, kDilation, kDrafts)));
};

bool all_are(const TensorView& view, double expected) {
  return std::ranges::all_of(values_of(view),
                             [=](double x) { return std::isnan(expected) ? std::isnan(x) : x == expected; });
}

// What the twins give for the whole text at once.
class WholeText {
 public:
  explicit WholeText(DType result = f32) : layer_(Device::cpu(), bf16, result) {}

  // `count` rows from `row` on are those from `position` on.
  void expect_rows(const Layer::Results& got, int row, int position, int count) const {
    EXPECT_TRUE(same_bits(got.net.view().slice(0, row, count), whole_.net.view().slice(0, position, count)))
        << position;
    EXPECT_TRUE(same_bits(got.conv.view().slice(0, row, count), whole_.conv.view().slice(0, position, count)))
        << position;
  }
  [[nodiscard]] bool is_finite() const {
    return std::ranges::all_of(values_of(whole_.net), [](double x) { return std::isfinite(x); });
  }
  [[nodiscard]] Tensor matrices() const { return layer_.matrices(); }

 private:
  Layer layer_;
  Layer::Results whole_ = layer_.take({{0, kTokens, 0, kTokens}});
};

// The first gets operands of one term, and the second split ones.
constexpr std::array kResultTypes{bf16, f32};

class DeltaNets : public OnDevice {};

INSTANTIATE_TEST_SUITE_P(On, DeltaNets, ::testing::Bool(),
                         [](const auto& gpu) { return gpu.param ? "Gpu" : "Cpu"; });

TEST_P(DeltaNets, AgreeWithTransformers) {
  const TensorFile file(data_path("deltanet/qwen3_5.safetensors"));
  std::map<std::string, Tensor> t;
  for (const auto& [name, view] : file.tensors()) t.emplace(name, there(view));
  const int tokens = static_cast<int>(file.at("z").shape[0]);
  Integers positions(tokens);
  std::iota(positions.begin(), positions.end(), 0);
  const Tensor zero = there(from_integers({0}));
  const auto error_of = [&](int numerics, DType inputs, DType dtype) {
    for (const char* name : {"qkv", "a", "b"}) t[name] = there(converted(file.at(name), inputs));
    const Tensor out = poisoned(dtype, file.at("out").shape, device());
    run_now(GatedDeltaNet{t["qkv"],
                          t["z"],
                          t["a"],
                          t["b"],
                          t["conv_weight"],
                          t["a_log"],
                          t["dt_bias"],
                          t["norm_weight"],
                          there(from_integers({0, tokens})),
                          there(from_integers(positions)),
                          zero,
                          zero,
                          there(from_integers({tokens})),
                          poisoned(f32, delta_matrices_shape(1, 4), device()),
                          poisoned(inputs, delta_history_shape(1, 2, 4, 0), device()),
                          {.out = out}},
            {.numerics = numerics});
    return relative_error(values_of(out), values_of(file.at("out")));
  };
  EXPECT_LT(error_of(1, bf16, f32), 1e-5);
  for (const DType inputs : {bf16, f16, f32}) {
    for (const DType result : {bf16, f16, f32}) {
      EXPECT_LT(error_of(2, inputs, result), 1.25 * error_of(1, inputs, result))
          << to_string(inputs) << " to " << to_string(result);
    }
  }
}

// A result in bf16 hides most of these bits.
TEST(DeltaNetGpu, HandsTheTwinsBitsToTheNorm) {
  SKIP_WITHOUT_GPU();
  const Step whole{0, 43, 0, 43};
  Layer twin(Device::cpu(), bf16, bf16);
  const Tensor expected = poisoned(f32, {whole.end, kWidth});
  const deltanet::NetCall call(twin.net_of({whole}), expected.as<float>(), kNumericsVersion);
  ASSERT_EQ(call.form(), deltanet::Form::plain);
  deltanet::recur_in_chunks(call, call.requests.at(0));

  Layer layer(Device::cuda(), bf16, bf16);
  const GatedDeltaNet op = layer.net_of({whole});
  for (const std::string_view variant : variants(op)) {
    const std::size_t bytes = plan(op, {.variant = variant}).workspace_bytes;
    const Tensor workspace =
        poisoned(f32, {ceil_div(static_cast<std::int64_t>(bytes), kWidth), kWidth}, Device::cuda());
    run(op, {.workspace = {workspace.as<std::byte>(), bytes}, .variant = variant});
    EXPECT_TRUE(same_bits(workspace.view().slice(0, 0, whole.end), expected)) << variant;
  }
}

TEST_P(DeltaNets, KeepEarlierTokensFromValuesThatAreNotFinite) {
  const Step whole{0, 40, 0, 40};
  for (const DType dtype : kResultTypes) {
    const Tensor clean = Layer(Device::cpu(), dtype, dtype).take({whole}).net;
    for (const float value : {kNan, 3e38F, 1e7F}) {
      // In a query, a key and a value.
      for (const std::int64_t column : {5, 133, 300}) {
        Layer layer(device(), dtype, dtype);
        layer.overwrite(27, column, value);
        Layer twin(Device::cpu(), dtype, dtype);
        twin.overwrite(27, column, value);
        const Tensor expected = twin.take({whole}).net;
        for (std::size_t left = variants(layer.net_of({whole})).size(); left > 0; --left)
          EXPECT_TRUE(same_bits(layer.take({whole}).net, expected));
        EXPECT_TRUE(same_bits(expected.view().slice(0, 0, 27), clean.view().slice(0, 0, 27)));
        EXPECT_TRUE(!std::isnan(value) || std::isnan(values_of(expected.view().slice(0, 27, 1))[0]));
      }
    }
  }
}

TEST_P(DeltaNets, GiveTheSameBitsInAnyChunks) {
  for (const DType result : kResultTypes) {
    const WholeText whole(result);
    ASSERT_TRUE(whole.is_finite());
    Layer layer(device(), bf16, result);
    // Each pass starts in the slot that the one before has left.
    for (const int chunk : {1, 2, 3, 7, 33, 70, kTokens}) {
      for (int first = 0; first < kTokens; first += chunk) {
        const int end = std::min(first + chunk, kTokens);
        whole.expect_rows(layer.take({{first, end, first, end}}), 0, first, end - first);
      }
      EXPECT_TRUE(same_bits(layer.matrices(), whole.matrices())) << chunk;
    }
  }
}

TEST_P(DeltaNets, TakeBackDraftsAcrossCalls) {
  std::mt19937 random(5);
  const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
  for (const DType result : kResultTypes) {
    const WholeText whole(result);
    Layer layer(device(), bf16, result);
    for (int pass = 0; pass < 6; ++pass) {
      // The first `right` tokens that the layer has seen are those of the text.
      for (int settled = 0, right = 0; settled < kTokens;) {
        Step step{.first = between(std::max(settled, right - 1), std::min(right, kTokens - 1)),
                  .settled_before = settled};
        step.end = std::min(step.first + between(1, pass % 2 == 0 ? 3 : 40), kTokens);
        step.settled_after = between(std::max(settled, step.end - kDrafts), step.end);
        right = step.wrong_from = between(std::max(step.first, step.settled_after), step.end);
        whole.expect_rows(layer.take({step}), 0, step.first, right - step.first);
        settled = step.settled_after;
      }
      EXPECT_TRUE(same_bits(layer.matrices(), whole.matrices())) << pass;
    }
  }
}

TEST_P(DeltaNets, ServeRaggedBatchesWithPadding) {
  const WholeText whole;
  for (int turn = 0; turn < 5; ++turn) {
    Layer layer(device());
    for (int call = 0; call <= turn; ++call) layer.take({{0, 9, 0, 6, 0}});
    const Layer::Results got =
        layer.take({{0, 0, -1, -1, -1}, {9, 11, 6, 11, 0}, {4, 7, -1, -1, -1}, {0, 41, 0, 39}}, 2);
    whole.expect_rows(got, 0, 9, 2);
    whole.expect_rows(got, 5, 0, 41);
    for (const TensorView& out : {got.net.view(), got.conv.view()}) {
      EXPECT_TRUE(all_are(out.slice(0, 2, 3), 0) && all_are(out.slice(0, 46, 2), 0));
    }
  }
  EXPECT_TRUE(all_are(Layer(device()).take({}, 3).net, 0));
}

TEST_P(DeltaNets, GiveNanForBadIndicesAndKeepTheirState) {
  Layer layer(device());
  layer.take({{0, 20, 0, 20}});
  const Tensor matrices = layer.matrices();
  const Tensor history = layer.history();
  constexpr int kFar = (1 << 30) - 1;
  for (const Step& step : std::vector<Step>{{20, 22, 20, 22, 2},
                                            {20, 22, 21, 22},
                                            {20, 22, 14, 22},
                                            {20, 22, 20, 19},
                                            {20, 22, 20, 23},
                                            {20, 30, 20, 24},
                                            {2, 4, -1, 4},
                                            {20, 22, INT_MIN, INT_MAX},
                                            {kFar, kFar + 2, kFar, kFar + 2}}) {
    EXPECT_TRUE(all_are(layer.take({step}).net, kNan));
  }
  for (const Integers& offsets : {Integers{-1, 2}, {0, 3}, {2, 0}, {INT_MIN, INT_MAX}}) {
    GatedDeltaNet op = layer.net_of({{20, 22, 20, 22}});
    copy(from_integers(offsets), op.qo_indptr);
    const Tensor out = poisoned(f32, op.z.shape, device());
    op.output.out = out;
    for (const std::string_view variant : variants(op)) run_now(op, {.variant = variant});
    EXPECT_TRUE(all_are(out, 0));
  }
  EXPECT_TRUE(same_bits(layer.matrices(), matrices));
  EXPECT_TRUE(same_bits(layer.history(), history));
}

TEST_P(DeltaNets, QuantizeWithTheBitsOfTheQuantizer) {
  Layer layer(device());
  GatedDeltaNet op = layer.net_of({{0, 5, 0, 5}, {0, 1, 0, 1, 7}}, 1);
  const Tensor out = poisoned(bf16, op.z.shape, device());
  const std::array q{poisoned(e4m3, op.z.shape, device()), poisoned(e4m3, op.z.shape, device())};
  const std::array scale{poisoned(f32, op.a.shape, device()), poisoned(f32, op.a.shape, device())};
  op.output = {.out = out};
  run_now(op);
  run_now(Fp8Quantize{out, q[0], scale[0]});
  op.output = {.q = q[1], .scale = scale[1]};
  run_now(op);
  EXPECT_TRUE(same_bits(q[1], q[0]));
  EXPECT_TRUE(same_bits(scale[1], scale[0]));
}

TEST(DeltaNet, RefusesBadArguments) {
  Layer layer(Device::cpu());
  const GatedDeltaNet net = layer.net_of({{0, 4, 0, 4}});
  const auto refuses_with = [](auto op, auto member, const auto& value, const char* words) {
    op.*member = value;
    EXPECT_TRUE(refuses([&] { run(op); }, words));
  };
  refuses_with(net, &GatedDeltaNet::qkv, net.qkv.slice(1, 0, kChannels - kDeltaHeadSize), "qkv must have");
  refuses_with(net, &GatedDeltaNet::z, net.z.slice(1, 0, 8), "z must have");
  refuses_with(net, &GatedDeltaNet::a, Tensor(f32, net.a.shape).view(), "a must");
  refuses_with(net, &GatedDeltaNet::history, net.history.slice(1, 0, 2), "rings must hold 6 to 34");
  refuses_with(net, &GatedDeltaNet::history, net.history.slice(1, 0, 6),
               "18 + max_drafts tokens since numerics version 2");
  refuses_with(net, &GatedDeltaNet::matrices, net.matrices.slice(0, 0, 1), "matrices");
  refuses_with(net, &GatedDeltaNet::settled_after, net.qo_indptr, "settled_after");
  refuses_with(net, &GatedDeltaNet::output, GatedOutput{}, "output needs out");
  refuses_with(net, &GatedDeltaNet::output, GatedOutput{.out = net.z}, "overlap");
  refuses_with(net, &GatedDeltaNet::epsilon, -1.0F, "epsilon");
  const CausalConv conv = layer.conv_of(net);
  refuses_with(conv, &CausalConv::dilation, 0, "dilation");
  refuses_with(conv, &CausalConv::dilation, 5, "rings must hold 15");
  refuses_with(conv, &CausalConv::x, conv.x.slice(1, 0, 12), "multiple of 8");
}

}  // namespace
}  // namespace samebits::testing
