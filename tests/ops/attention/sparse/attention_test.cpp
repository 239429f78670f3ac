#include <algorithm>
#include <numeric>

#include "ops/attention/batch.hpp"
#include "samebits/sparse_attention.hpp"
#include "samebits/token_lists.hpp"
#include "support/on_device.hpp"
#include "support/tensor_file.hpp"
#include "support/vectors.hpp"

namespace samebits::testing {
namespace {

using enum DType;

class Sparse : public OnDevice {};
INSTANTIATE_TEST_SUITE_P(SparseTwin, Sparse, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(SparseGpu, Sparse, ::testing::Values(true));

// One request's rows from `first` on, each listing all of its tokens in blocks of 4.
class WholeLists {
 public:
  WholeLists(const Batch& batch, int first, int end, Device device)
      : cache_(Tensor::copy_of(batch.cache, device)),
        fused_(Tensor::copy_of(batch.fused, device)),
        slots_(i32, {end - first, (end / 4 + kSpareBlocks + 1) * 4 - 1}, device),
        counts_(i32, {end - first}, device) {
    const int rows = end - first;
    const int width = end / 4 + kSpareBlocks;
    std::vector<int> blocks(std::int64_t{rows} * width);
    for (int i = 0; i < rows * width; ++i) blocks[i] = i % width;
    std::vector<int> positions(rows);
    std::iota(positions.begin(), positions.end(), first);
    run_now(ExpandBlocks{
        .blocks = int_tensor(blocks, device).view().reshape({rows, width}),
        .positions = int_tensor(positions, device),
        .list = slots_,
        .counts = counts_,
        .table = PageTable{int_tensor(std::vector(rows, 0), device), int_tensor(batch.kv_indptr, device),
                           int_tensor(batch.kv_indices, device), batch.paging.page_size, batch.page_count}});
    queries = {fused_.view().slice(1, 0, batch.geometry.heads()), batch.cache_view(cache_, 0),
               batch.cache_view(cache_, 1), slots_, counts_};
  }

  ListedQueries queries;

 private:
  static constexpr int kSpareBlocks = 40;

  Tensor cache_;
  Tensor fused_;
  Tensor slots_;
  Tensor counts_;
};

void expect_every_variant(const SparseAttention& op, const TensorView& expected) {
  for (const std::string_view variant : variants(op)) {
    fill_bytes(op.out, contract::kPoison);
    run_now(op, {.variant = variant});
    EXPECT_TRUE(same_bits(op.out, expected)) << variant;
  }
}

TEST_P(Sparse, AListOfTheWholeContextHasTheBitsOfDenseAttention) {
  struct Setting {
    Geometry geometry;
    Paging paging;
    int first;
    int end;
  };
  for (const auto& [geometry, paging, first, end] :
       {Setting{{bf16, 256, 2, 12}, {400, Layout::by_token}, 2046, 2051},
        {{f16, 64, 1, 19}, {16, Layout::by_page}, 0, 135},
        {{f16, 128, 2, 1}, {48, Layout::heads_outermost}, 1277, 1283},
        {{bf16, 64, 3, 2}, {784, Layout::separate}, 60, 70}}) {
    SCOPED_TRACE(to_string(geometry));
    const Sequence sequence(geometry, end, 1);
    set_columns(sequence.v, end - 2, 5, 1, contract::kInfinity);
    const Batch batch(geometry, {{&sequence, first, end}}, paging);
    const Tensor dense = batch.attend();
    WholeLists lists(batch, first, end, device());
    const Tensor out(f32, dense.view().shape, device());
    expect_every_variant({lists.queries, out}, dense);
    lists.queries.counts.reset();
    expect_every_variant({lists.queries, out}, dense);
  }
}

TEST_P(Sparse, RanksThatShareOutTheSegmentsGiveTheBitsOfOneCall) {
  const Geometry geometry{bf16, 128, 2, 3};
  const Sequence sequence(geometry, 1500, 2);
  const Batch batch(geometry, {{&sequence, 1497, 1500}});
  const WholeLists lists(batch, 1497, 1500, device());
  const Dims shape = lists.queries.q.shape;
  const Tensor gate = there(random_tensor(bf16, shape, 3));
  const Tensor whole(f32, shape, device());
  run_now(SparseAttention{lists.queries, whole, gate});

  const std::int64_t width = lists.queries.slots.shape[1];
  const std::int64_t segments = attention_segments(width, geometry.head_size);
  ASSERT_EQ(segments, 11);
  for (const std::int64_t ranks : {1, 2, 4}) {
    const Tensor weights = poisoned(f32, {shape[0], shape[1], segments, 2}, device());
    const Tensor values = poisoned(f32, {shape[0], shape[1], segments, shape[2]}, device());
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      const std::int64_t first = rank * segments / ranks;
      const std::int64_t count = (rank + 1) * segments / ranks - first;
      // A rank knows only its own places.
      const std::int64_t start = attention_segment_start(first, shape[2]);
      const std::int64_t places = std::min(width, attention_segment_start(first + count, shape[2])) - start;
      const Tensor own = poisoned(i32, lists.queries.slots.shape, device());
      copy(lists.queries.slots.slice(1, start, places), own.view().slice(1, start, places));
      ListedQueries queries = lists.queries;
      queries.slots = own;
      run_now(SparsePartials{
          queries, {weights.view().slice(2, first, count), values.view().slice(2, first, count)}, first});
    }
    const Tensor merged = poisoned(f32, shape, device());
    run_now(MergePartials{{weights, values}, merged, gate});
    EXPECT_TRUE(same_bits(merged, whole)) << ranks << " ranks";
  }
}

class SparseVectors : public Sparse {
 protected:
  void SetUp() override {
    Sparse::SetUp();
    SKIP_WITHOUT_FURTHER_VECTORS();
    file_ = std::make_unique<TensorFile>(further_vectors() / "qsa/qsa.safetensors");
  }
  [[nodiscard]] Tensor stored(const std::string& name) const { return there(file_->at(name)); }

 private:
  std::unique_ptr<TensorFile> file_;
};
INSTANTIATE_TEST_SUITE_P(SparseTwin, SparseVectors, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(SparseGpu, SparseVectors, ::testing::Values(true));

TEST_P(SparseVectors, ExpansionListsTheTokensThatTransformersDoes) {
  const Tensor expected = stored("selected_tokens");
  const Tensor list(i32, expected.view().shape, device());
  run_now(ExpandBlocks{stored("selected_blocks_canonical"), stored("pos"), list});
  const std::vector<double> margins = values_of(stored("margin"));
  for (std::int64_t row = 0; row < std::ssize(margins); ++row) {
    if (margins[row] == 0) continue;  // There transformers broke a tie another way.
    std::vector<double> theirs = values_of(expected.view().slice(0, row, 1));
    std::sort(theirs.begin(), std::ranges::find(theirs, -1));
    EXPECT_EQ(values_of(list.view().slice(0, row, 1)), theirs) << "row " << row;
  }
  EXPECT_EQ(std::ranges::count(margins, 0), 1);
}

TEST_P(SparseVectors, AttentionIsWithinBf16RoundingOfTransformers) {
  constexpr std::int64_t kPageSize = 528;
  const auto paged = [&](const std::string& name) {
    const Tensor tokens = stored(name);
    Tensor cache = poisoned(bf16, {1, kPageSize, 2, 256}, device());
    copy(tokens, cache.view().reshape({kPageSize, 2, 256}).slice(0, 0, tokens.view().shape[0]));
    return cache;
  };
  const Tensor q = stored("q");
  const Tensor k = paged("k");
  const Tensor v = paged("v");
  const Tensor tokens = stored("attn_tokens");
  const Tensor out(f32, q.view().shape, device());
  run_now(SparseAttention{{q, k, v, tokens}, out});
  EXPECT_LT(relative_error(values_of(out), values_of(stored("attn_out"))), 0x1p-9);
  const Tensor gated(bf16, q.view().shape, device());
  run_now(SparseAttention{{q, k, v, tokens}, gated, stored("gate")});
  EXPECT_LT(relative_error(values_of(gated), values_of(stored("attn_out_gated_bf16"))), 3 * 0x1p-9);
}

TEST(SparseChecks, RefuseBadArguments) {
  const Tensor q = random_tensor(bf16, {2, 4, 64}, 1);
  const Tensor cache = random_tensor(bf16, {1, 16, 2, 64}, 2);
  const Tensor slots = poisoned(i32, {2, 200});
  const Tensor out(f32, {2, 4, 64});
  const Tensor weights(f32, {2, 4, 2, 2});
  const Tensor values(f32, {2, 4, 2, 64});
  const ListedQueries queries{q, cache, cache, slots};
  const auto refused = [](const auto& op, const std::string& words) {
    return refuses([&] { run(op); }, words);
  };
  EXPECT_NO_THROW(run(SparsePartials{queries, {weights, values}}));
  EXPECT_TRUE(refused(SparseAttention{{q, cache, cache, slots.view().slice(0, 0, 1)}, out}, "slots"));
  EXPECT_TRUE(
      refused(SparseAttention{{q, cache, cache, slots.view().slice(1, 0, 0)}, out}, "1 to 16777216 columns"));
  EXPECT_TRUE(refused(SparseAttention{{q, cache, cache, slots, int_tensor({1})}, out}, "counts"));
  EXPECT_TRUE(refused(SparseAttention{{q, cache, cache, slots, std::nullopt, -1.0F}, out}, "scale must be"));
  EXPECT_TRUE(refused(SparseAttention{queries, q}, "out"));
  EXPECT_TRUE(refused(SparseAttention{queries, out, out}, "gate"));
  EXPECT_TRUE(refused(SparsePartials{queries, {weights, values}, 1}, "do not lie among the list's 2"));
  EXPECT_TRUE(refused(SparsePartials{queries, {weights.view().slice(2, 0, 1), values}}, "weights"));
  EXPECT_TRUE(refused(MergePartials{{weights, values.view().slice(3, 0, 32)}, out}, "head size must be"));
  EXPECT_TRUE(refuses([] { attention_segments(-1, 64); }, "width must be"));
  EXPECT_TRUE(refuses([] { attention_segment_start(1 << 20, 64); }, "segment must be"));

  const Tensor blocks = poisoned(i32, {2, 3});
  const Tensor list(i32, {2, 15});
  const Tensor pair = int_tensor({0, 0});
  EXPECT_NO_THROW(run(ExpandBlocks{blocks, pair, list}));
  EXPECT_TRUE(refused(ExpandBlocks{blocks, pair, slots}, "list"));
  EXPECT_TRUE(refused(ExpandBlocks{blocks, pair, list, pair}, "positions"));
  EXPECT_TRUE(
      refused(ExpandBlocks{.blocks = blocks, .positions = pair, .list = list, .ratio = 0}, "ratio must be"));
  EXPECT_TRUE(refused(ResolveSlots{list, list, {pair, pair, pair, 16, 1}}, "tokens"));
  const TensorView resolved = list.view().slice(1, 0, 3);
  EXPECT_TRUE(refused(ResolveSlots{blocks, resolved, {pair, pair, pair, 0, 1}}, "page_size must be"));
  EXPECT_TRUE(
      refused(ResolveSlots{blocks, resolved, {pair, pair, pair, 1 << 16, 1 << 15}}, "fewer than 2^31 slots"));
}

}  // namespace
}  // namespace samebits::testing
