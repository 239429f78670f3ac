#include "reference/top_k.hpp"

#include "core/portable.hpp"
#include "core/stream.hpp"
#include "families/select/top_k_scores.hpp"
#include "samebits/top_k.hpp"
#include "support/on_device.hpp"
#include "support/row_ops.hpp"
#include "support/tensor_file.hpp"
#include "support/vectors.hpp"

namespace samebits::testing {
namespace {

using enum DType;
using Values = std::vector<double>;

// Not poison, which would pass for -1.
void make_stale(const TensorView& indices, Stream stream = nullptr) { fill_bytes(indices, 0x55, stream); }

// Each test runs on the twin, and again on a GPU, where every variant must also give the twin's indices.
class TopKs : public OnDevice {
 protected:
  static Values choose(const TensorView& scores, std::int64_t k, const std::vector<std::int32_t>& lengths) {
    const Tensor counts = from_integers(lengths);
    const Tensor indices(i32, {scores.shape[0], k});
    make_stale(indices);
    if (GetParam()) {
      std::set<std::string_view> ran;
      expect_kernels_match_twin(
          {scores, indices, counts},
          [](const Buffers& b) {
            return TopK{b[0], b[1], b[2]};
          },
          ran);
    }
    run(TopK{scores, indices, counts});
    return values_of(indices);
  }

  static Values choose(const std::vector<float>& row, std::int64_t k) {
    return choose(TensorView::packed(row.data(), f32, {1, std::ssize(row)}), k, {INT32_MAX});
  }
};

INSTANTIATE_TEST_SUITE_P(On, TopKs, ::testing::Bool(),
                         [](const auto& on_gpu) { return on_gpu.param ? "Gpu" : "Cpu"; });

TEST_P(TopKs, ListsTheBestAscendingWithTiesToTheLowerIndex) {
  EXPECT_EQ(choose({2, 1, 3, 2, 9, 2}, 4), (Values{0, 2, 3, 4}));
  EXPECT_EQ(choose({-1, -0.0F, 0.0F, -0.0F, 0.0F}, 2), (Values{1, 2}));
  EXPECT_EQ(choose({0, -0x1p-149F, 0x1p-149F}, 1), (Values{2}));
}

TEST_P(TopKs, EveryNanIsAboveInfinityAndMinusInfinityIsAScore) {
  EXPECT_EQ(choose({kInfinity, 1, -kNan, kNan, float_from_bits(kNanF32)}, 2), (Values{2, 3}));
  EXPECT_EQ(choose({-kInfinity, -kInfinity, -kInfinity, -1}, 3), (Values{0, 1, 3}));
}

TEST_P(TopKs, LengthsAreClampedAndShortRowsFilled) {
  const Tensor scores = from_values(f32, {5, 3}, {1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3});
  EXPECT_EQ(choose(scores, 2, {INT32_MIN, 0, 1, 2, 4}), (Values{-1, -1, -1, -1, 0, -1, 0, 1, 1, 2}));
}

TEST_P(TopKs, MatchesTheReferenceOnHardRowsOfEachType) {
  constexpr std::int32_t kWidth = 33000;  // Every variant takes it.
  for (const DType dtype : kFloatDTypes) {
    const Tensor scores(dtype, {contract::kScoreKinds, kWidth});
    Values expected;
    for (int kind = 0; kind < contract::kScoreKinds; ++kind) {
      const TensorView row = scores.view().slice(0, kind, 1);
      contract::fill_hard_scores(row, kind, kWidth - 9, kind);
      for (const int index : reference::top_k(values_of(row), kWidth - 9, 2048)) expected.push_back(index);
    }
    EXPECT_EQ(choose(scores, 2048, std::vector(contract::kScoreKinds, kWidth - 9)), expected)
        << to_string(dtype);
  }
}

TEST_P(TopKs, SelectsTheBlocksOfAQsaLayer) {
  SKIP_WITHOUT_FURTHER_VECTORS();
  const TensorFile file(further_vectors() / "qsa" / "qsa.safetensors");
  std::vector<std::int32_t> visible_blocks;
  for (const double position : values_of(file.at("pos")))
    visible_blocks.push_back((static_cast<std::int32_t>(position) + 1) / 4);
  const TensorView expected = file.at("selected_blocks_canonical");
  EXPECT_EQ(choose(file.at("scores"), expected.shape[1], visible_blocks), values_of(expected));
}

TEST(TopKGpu, OneGraphServesEveryLength) {
  SKIP_WITHOUT_GPU();
  constexpr std::int32_t kWidth = 3 << 15;
  const Tensor scores(f32, {contract::kScoreKinds, kWidth});
  const Tensor expected(i32, {contract::kScoreKinds, 512});
  const Tensor gpu_scores = on_gpu(scores);
  const Tensor gpu_indices = on_gpu(expected);
  const Tensor gpu_lengths = poisoned(i32, {contract::kScoreKinds}, Device::cuda());
  const TopK op{gpu_scores, gpu_indices, gpu_lengths};
  const auto stream = make_stream(Device::cuda());
  std::vector<std::pair<std::string_view, std::function<void()>>> graphs;
  for (const std::string_view variant : variants(op)) {
    run_now(op, {.variant = variant});
    graphs.emplace_back(variant, capture_graph(Device::cuda(), stream.get(), [&] {
                          run(op, {.stream = stream.get(), .variant = variant});
                        }));
  }

  std::vector<std::int32_t> lengths{0, 1, 511, 512, 513, 2304, 2305};
  // Where any variant adds a block or a tile.
  for (std::int32_t edge = 2048; edge <= kWidth; edge += edge < 32768 ? 2048 : 8192)
    lengths.insert(lengths.end(), {edge - 1, edge, edge + 1});
  for (const std::int32_t length : lengths) {
    for (int kind = 0; kind < contract::kScoreKinds; ++kind)
      contract::fill_hard_scores(scores.view().slice(0, kind, 1), kind, length, length + kind);
    const Tensor counts = from_integers(std::vector(contract::kScoreKinds, length));
    run(TopK{scores, expected, counts});
    copy(scores, gpu_scores, stream.get());
    copy(counts, gpu_lengths, stream.get());
    for (const auto& [variant, replay] : graphs) {
      make_stale(gpu_indices, stream.get());
      replay();
      synchronize(Device::cuda(), stream.get());
      ASSERT_TRUE(same_bits(gpu_indices, expected)) << variant << " at length " << length;
    }
  }
}

TEST(TopKChecks, NoRowsNoPlacesAndNoScoresAreFine) {
  run(TopK{TensorView::packed(nullptr, f32, {0, 9}), TensorView::packed(nullptr, i32, {0, 4})});
  run(TopK{Tensor(f32, {2, 9}), TensorView::packed(nullptr, i32, {2, 0})});
  const Tensor indices(i32, {2, 2});
  make_stale(indices);
  run(TopK{TensorView::packed(nullptr, f32, {2, 0}), indices});
  EXPECT_EQ(values_of(indices), Values(4, -1));
}

TEST(TopKChecks, RefusalsNameTheCause) {
  const Tensor scores(f32, {2, 8});
  const Tensor indices(i32, {2, 4});
  const auto refused = [](const TopK& op, const std::string& words) {
    return refuses([&] { run(op); }, words);
  };
  EXPECT_TRUE(refused({Tensor(f64, {2, 8}), indices}, "top_k: scores"));
  EXPECT_TRUE(refused({Tensor(f32, {16}), indices}, "top_k: scores"));
  EXPECT_TRUE(
      refused({Tensor(f32, {2, TopK::kMaxScores + 1}), indices}, "at most 1048576 columns, not 1048577"));
  EXPECT_TRUE(refused({scores, Tensor(i32, {2, 2049})}, "at most 2048 columns, not 2049"));
  EXPECT_TRUE(refused({scores, Tensor(i64, {2, 4})}, "top_k: indices"));
  EXPECT_TRUE(refused({scores, Tensor(i32, {3, 4})}, "top_k: indices"));
  EXPECT_TRUE(refused({scores, indices, Tensor(i32, {3})}, "top_k: lengths"));
  EXPECT_TRUE(refused({scores, indices, Tensor(i64, {2})}, "top_k: lengths"));
  EXPECT_TRUE(refused({scores, TensorView::packed(scores.view().data, i32, {2, 4})}, "scores"));
  EXPECT_TRUE(refused({scores, indices, TensorView::packed(indices.view().data, i32, {2})}, "lengths"));
}

}  // namespace
}  // namespace samebits::testing
