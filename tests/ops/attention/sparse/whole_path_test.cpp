// Selection, expansion and attention together, at Qwen3.8-Flash-Next's geometry.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "harness/session.hpp"
#include "numerics/formats.hpp"
#include "ops/attention/batch.hpp"
#include "samebits/indexer.hpp"
#include "samebits/sparse_attention.hpp"
#include "samebits/token_lists.hpp"
#include "support/on_device.hpp"

namespace samebits::testing {
namespace {

using enum DType;

constexpr int kHeads = 24;
constexpr int kKvHeads = 2;
constexpr int kHeadSize = 256;
constexpr int kBlocks = 512;
constexpr int kPageSize = 1568;
constexpr int kMaxContext = 262144;

// One sequence's caches, in shuffled pages. Unused slots hold NaN, and the tokens do not depend on the
// shuffle.
struct Context {
  Context(int length, std::uint64_t shuffle)
      : tokens(length),
        pages(ceil_div(tokens, kPageSize)),
        kv(poisoned(bf16, {std::ssize(pages) + 1, kPageSize, kKvHeads, std::int64_t{2} * kHeadSize})),
        index(poisoned(bf16, {std::ssize(pages) + 1, kPageSize / kIndexBlockTokens, kIndexHeadSize})) {
    std::iota(pages.begin(), pages.end(), 1);
    std::ranges::shuffle(pages, std::mt19937_64(shuffle));
    // Tokens are windows of one random sequence, which is quicker than making half a gigabyte of them.
    constexpr std::int64_t kStarts = 1000003;
    const Tensor noise = random_tensor(bf16, {kStarts + kv.view().strides[1]}, 1);
    for (int token = 0; token < tokens; ++token) {
      const Bf16* window = noise.as<Bf16>() + std::int64_t{token} * 7919 % kStarts;
      std::copy_n(window, kv.view().strides[1], token_at(token));
      if (token % kIndexBlockTokens == 3) std::copy_n(window + 1, kIndexHeadSize, index_key_of(token));
    }
  }

  [[nodiscard]] std::int64_t slot_of(int token) const {
    return std::int64_t{pages[token / kPageSize]} * kPageSize + token % kPageSize;
  }
  [[nodiscard]] Bf16* token_at(int token) const {
    return kv.as<Bf16>() + slot_of(token) * kv.view().strides[1];
  }
  [[nodiscard]] Bf16* index_key_of(int token) const {
    return index.as<Bf16>() + slot_of(token) / kIndexBlockTokens * kIndexHeadSize;
  }

  int tokens;
  std::vector<int> pages;
  Tensor kv;
  Tensor index;
};

struct Rows {
  Rows(std::vector<int> at, std::uint64_t seed)
      : positions(std::move(at)),
        index_q(random_tensor(bf16, {std::ssize(positions), kIndexHeads, kIndexHeadSize}, seed)),
        q(random_tensor(bf16, {std::ssize(positions), kHeads, kHeadSize}, seed + 1, 2)),
        gate(random_tensor(bf16, q.view().shape, seed + 2)) {}

  std::vector<int> positions;
  Tensor index_q;
  Tensor q;
  Tensor gate;
};

// A decode step for `count` requests that share a context's pages. Its tensors stay in place from load to
// load.
class Step {
 public:
  Step(const Context& context, std::int64_t count, Device device)
      : session(device),
        blocks(i32, {count, kBlocks}, device),
        out(f32, {count, kHeads, kHeadSize}, device),
        max_length_(context.tokens),
        kv_(bf16, context.kv.view().shape, device),
        index_(bf16, context.index.view().shape, device),
        index_q_(bf16, {count, kIndexHeads, kIndexHeadSize}, device),
        q_(bf16, out.view().shape, device),
        gate_(bf16, out.view().shape, device),
        counting_(i32, {count + 1}, device),
        kv_indptr_(i32, {count + 1}, device),
        kv_indices_(i32, {count * std::ssize(context.pages)}, device),
        last_page_(i32, {count}, device),
        positions_(i32, {count}, device),
        counts_(i32, {count}, device),
        slots_(i32, {count, (kBlocks + 1) * kIndexBlockTokens - 1}, device) {}

  void load(const Context& context, const Rows& rows, std::int64_t first = 0) {
    const std::int64_t count = q_.view().shape[0];
    const std::vector<int> positions(rows.positions.begin() + first, rows.positions.begin() + first + count);
    std::vector<int> counting{0};
    std::vector<int> indptr{0};
    std::vector<int> indices;
    std::vector<int> last_page;
    for (const int position : positions) {
      indices.insert(indices.end(), context.pages.begin(), context.pages.begin() + position / kPageSize + 1);
      counting.push_back(counting.back() + 1);
      indptr.push_back(static_cast<int>(indices.size()));
      last_page.push_back(position % kPageSize + 1);
    }
    indices.resize(kv_indices_.view().elements(), -1);
    session.copy(context.kv, kv_);
    session.copy(context.index, index_);
    session.copy(rows.index_q.view().slice(0, first, count), index_q_);
    session.copy(rows.q.view().slice(0, first, count), q_);
    session.copy(rows.gate.view().slice(0, first, count), gate_);
    session.copy(int_tensor(counting), counting_);
    session.copy(int_tensor(indptr), kv_indptr_);
    session.copy(int_tensor(indices), kv_indices_);
    session.copy(int_tensor(last_page), last_page_);
    session.copy(int_tensor(positions), positions_);
    session.begin_trial();
  }

  void queue() {
    const TensorView& kv = kv_;
    const PageTable table{counting_.view().slice(0, 0, q_.view().shape[0]), kv_indptr_, kv_indices_,
                          kPageSize, kv.shape[0]};
    session.run(
        IndexSelect{index_q_, index_, counting_, kv_indptr_, kv_indices_, last_page_, blocks, max_length_});
    session.run(ExpandBlocks{blocks, positions_, slots_, counts_, kIndexBlockTokens, table});
    session.run(SparseAttention{
        {q_, kv.slice(3, 0, kHeadSize), kv.slice(3, kHeadSize, kHeadSize), slots_, counts_}, out, gate_});
  }

  contract::Session session;
  Tensor blocks;
  Tensor out;

 private:
  int max_length_;
  Tensor kv_, index_, index_q_, q_, gate_;
  Tensor counting_, kv_indptr_, kv_indices_, last_page_, positions_, counts_, slots_;
};

class WholePath : public OnDevice {};
INSTANTIATE_TEST_SUITE_P(SparseTwin, WholePath, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(SparseGpu, WholePath, ::testing::Values(true));

// Each query head has a key of its own to find, so one step tries 24 places.
TEST_P(WholePath, KeysPlantedAnywhereInTheLongestContextAreSelectedAndDominate) {
  const Context context(kMaxContext, 1);
  const Rows rows({kMaxContext - 1}, 2);
  for (std::int64_t i = 0; i < rows.gate.view().elements(); ++i) contract::set_value(rows.gate, i, 30);
  const auto place_of = [](int head) {
    return static_cast<int>(std::int64_t{kMaxContext - 1} * head / (kHeads - 1));
  };
  for (int head = 0; head < kHeads; ++head) {
    const Bf16* index_q = rows.index_q.as<Bf16>() + std::int64_t{head} % kIndexHeads * kIndexHeadSize;
    std::copy_n(index_q, kIndexHeadSize, context.index_key_of(place_of(head)));
    Bf16* key = context.token_at(place_of(head)) + std::int64_t{head} / (kHeads / kKvHeads) * 2 * kHeadSize;
    std::copy_n(rows.q.as<Bf16>() + std::int64_t{head} * kHeadSize, kHeadSize, key);
    std::fill_n(key + kHeadSize, kHeadSize, narrow<Bf16>(static_cast<float>(10 + head)));
  }
  Step step(context, 1, device());
  step.load(context, rows);
  step.queue();
  step.session.wait();
  const std::vector<double> blocks = values_of(step.blocks);
  for (int head = 0; head < kHeads; ++head) {
    EXPECT_EQ(std::ranges::count(blocks, place_of(head) / kIndexBlockTokens), 1) << "head " << head;
    EXPECT_LT(relative_error(values_of(step.out.view().slice(1, head, 1)),
                             std::vector<double>(kHeadSize, 10 + head)),
              1e-4)
        << "head " << head;
  }
}

TEST_P(WholePath, AReplayInABatchAndInOtherPagesHasTheBitsOfRowsAlone) {
  for (const int tokens : {8192, 32768, kMaxContext}) {
    if (tokens == kMaxContext && !device().is_cuda()) continue;
    SCOPED_TRACE(tokens);
    const Context context(tokens, 1);
    const Context moved(tokens, 2);
    ASSERT_NE(context.pages, moved.pages);
    Step step(context, 4, device());
    step.load(context, Rows({5, tokens / 2, 2049, tokens - 2}, 3));
    const std::function<void()> replay = step.session.record([&] { step.queue(); });
    const Rows rows({tokens - 1, 2, tokens - 1003, 2051}, 7);
    step.load(moved, rows);
    replay();
    step.session.wait();

    Step alone(context, 1, Device::cpu());
    for (std::int64_t row = 0; row < 4; ++row) {
      alone.load(context, rows, row);
      alone.queue();
      EXPECT_TRUE(same_bits(step.blocks.view().slice(0, row, 1), alone.blocks)) << "row " << row;
      EXPECT_TRUE(same_bits(step.out.view().slice(0, row, 1), alone.out)) << "row " << row;
    }
    EXPECT_TRUE(std::ranges::all_of(values_of(step.out), [](double value) { return std::isfinite(value); }));
  }
}

}  // namespace
}  // namespace samebits::testing
