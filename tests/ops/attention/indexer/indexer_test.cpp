#include <sys/mman.h>

#include "core/dry_run.hpp"
#include "core/has_cuda.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/attention/indexer/layer.hpp"
#include "samebits/norm.hpp"
#include "samebits/rope.hpp"
#include "samebits/top_k.hpp"
#include "support/tensor_file.hpp"
#include "support/vectors.hpp"

namespace samebits::testing {
namespace {

using enum DType;
using Values = std::vector<double>;

TensorView rows_of(const TensorView& view, std::int64_t first, std::int64_t count = 1) {
  return view.slice(0, first, count);
}

Tensor random_queries(DType dtype, std::int64_t rows) {
  return random_tensor(dtype, {rows, kIndexHeads, kIndexHeadSize}, 5);
}

bool all_nan(const TensorView& view) {
  return std::ranges::all_of(values_of(view), [](double value) { return std::isnan(value); });
}

// Transformers rounds the mean, the norm, the cosine and sine, two products and their sum, each by up to 2^-8
// of a rotated pair's length. They never all add up.
void expect_within_bf16_rounding(const TensorView& got_view, const TensorView& stored_view) {
  const Values got = values_of(got_view);
  const Values stored = values_of(stored_view);
  EXPECT_LT(relative_error(got, stored), 0x1p-8);
  for (std::size_t i = 0; i < stored.size(); ++i) {
    const double length = std::hypot(stored[i], i % kIndexHeadSize < 64 ? stored[i ^ 32] : 0.0);
    ASSERT_NEAR(got.at(i), stored[i], 4 * 0x1p-8 * length) << i;
  }
}

TEST_P(Indexer, EachStageMatchesTransformers) {
  SKIP_WITHOUT_FURTHER_VECTORS();
  const TensorFile file(further_vectors() / "qsa/qsa.safetensors");
  IndexLayer layer(device(), {});
  layer.q_weight = layer.hold(file.at("q_layernorm.weight"));
  layer.k_weight = layer.hold(file.at("k_layernorm.weight"));

  const int tokens = layer.geometry.max_tokens;
  const Tensor projected = random_tensor(bf16, {tokens, kProjectedWidth}, 1);
  constexpr std::int64_t kQueryWidth = kProjectedWidth - kIndexHeadSize;
  copy(file.at("index_k_raw"), projected.view().slice(1, kQueryWidth, kIndexHeadSize));
  std::vector<IndexChunk> rows;
  for (const double value : values_of(file.at("pos"))) {
    const int position = static_cast<int>(value);
    copy(rows_of(file.at("index_q_raw"), std::ssize(rows)).reshape({1, kQueryWidth}),
         rows_of(projected, position).slice(1, 0, kQueryWidth));
    rows.push_back({0, position, position + 1});
  }
  const IndexPrepare prepare = layer.prepare(layer.tables({{0, 0, tokens}}), projected);
  run_now(prepare);
  expect_within_bf16_rounding(layer.keys(0, tokens / kIndexBlockTokens), file.at("index_k"));
  for (int row = 0; row < std::ssize(rows); ++row) {
    expect_within_bf16_rounding(rows_of(prepare.q_out, rows[row].first), rows_of(file.at("index_q"), row));
  }

  layer.set_keys(0, file.at("index_k"));
  const IndexScores scores = layer.scores(layer.tables(rows), file.at("index_q"));
  run_now(scores);
  const Values got = values_of(scores.scores);
  const Values lengths = values_of(scores.lengths);
  const Values stored = values_of(file.at("scores"));
  const std::size_t columns = scores.scores.shape[1];
  for (std::size_t i = 0; i < stored.size(); ++i) {
    ASSERT_EQ(static_cast<double>(i % columns) < lengths[i / columns], std::isfinite(stored[i])) << i;
    ASSERT_TRUE(std::isfinite(stored[i]) ? std::abs(got[i] - stored[i]) < 1e-5 : std::isnan(got[i])) << i;
  }

  const TensorView& canonical = file.at("selected_blocks_canonical");
  const IndexSelect select = layer.select(layer.tables(rows), file.at("index_q"), canonical.shape[1]);
  run_now(select);
  EXPECT_TRUE(same_bits(select.blocks, canonical));
}

// RmsNorm to f32, and then Rope.
Tensor norm_and_rotate(const IndexLayer& layer, const TensorView& x, const TensorView& weight,
                       int position_step) {
  std::vector<float> gains;
  for (const double value : values_of(weight)) gains.push_back(1.0F + static_cast<float>(value));
  std::vector<int> positions(x.shape[0]);
  for (int i = 0; i < x.shape[0]; ++i) positions[i] = i * position_step;
  const Tensor normed(f32, x.shape);
  Tensor out(layer.geometry.dtype, x.shape);
  run(RmsNorm{x, from_values(f32, {kIndexHeadSize}, gains), normed});
  run(Rope{normed, normed.view().slice(1, 0, 0), from_integers(positions),
           Tensor::copy_of(layer.rope_table, Device::cpu()), out, out.view().slice(1, 0, 0)});
  return out;
}

TEST_P(Indexer, PrepareHasTheBitsOfRmsNormAndRope) {
  constexpr int kBlocks = 20;
  constexpr int kTokens = kBlocks * kIndexBlockTokens;
  for (const DType dtype : kFloatDTypes) {
    IndexLayer layer(device(), {.dtype = dtype});
    IndexPrepare op =
        layer.prepare(layer.tables({{0, 0, kTokens}}), random_tensor(dtype, {kTokens, kProjectedWidth}, 3));
    const auto packed = [](const TensorView& heads) {
      return Tensor::copy_of(heads.reshape({kTokens, kProjectedWidth - kIndexHeadSize}), Device::cpu());
    };
    const Tensor queries = norm_and_rotate(layer, packed(op.q).view().reshape(op.q.shape), op.q_weight, 1);
    const Values k = values_of(op.k);
    std::vector<float> means;
    for (int i = 0; i < kBlocks * kIndexHeadSize; ++i) {
      const auto key = [&](int token) {
        return static_cast<float>(k[(i / kIndexHeadSize * 4 + token) * kIndexHeadSize + i % kIndexHeadSize]);
      };
      means.push_back(((key(0) + key(1)) + (key(2) + key(3))) / 4);
    }
    const Tensor keys =
        norm_and_rotate(layer, from_values(f32, {kBlocks, 1, kIndexHeadSize}, means), op.k_weight, 4);

    op.q_out = op.q;
    run_now(op);
    EXPECT_TRUE(same_bits(packed(op.q_out), packed(queries)));
    EXPECT_TRUE(same_bits(layer.keys(0, kBlocks), keys.view().reshape({kBlocks, kIndexHeadSize})));
  }
}

// Two requests advance together by chunks of every length, each followed by draft tokens that are taken back.
TEST_P(Indexer, AnyChunkingAndRollbackGivesTheSameBits) {
  constexpr int kTokens = 200;
  const Tensor projected = random_tensor(bf16, {2, kTokens, kProjectedWidth}, 4);
  const TensorView all_rows = projected.view().reshape({std::int64_t{2} * kTokens, kProjectedWidth});
  IndexLayer whole(Device::cpu(), {.requests = 2});
  const IndexPrepare expected = whole.prepare(whole.tables({{0, 0, kTokens}, {1, 0, kTokens}}), all_rows);
  run(expected);

  for (const int ring_size : {3, 4, 9}) {
    for (const int longest : {1, 7, 30}) {
      IndexLayer layer(device(), {.requests = 2, .page_size = 16, .ring_size = ring_size});
      std::array done{0, 0};
      for (std::uint64_t step = 0; std::ranges::min(done) < kTokens; ++step) {
        std::vector<IndexChunk> chunks;
        std::array<int, 2> accepted{};
        for (const int request : {0, 1}) {
          const std::uint64_t bits = contract::random_bits(request, step);
          accepted.at(request) = std::min(static_cast<int>(bits % (longest + 1)), kTokens - done.at(request));
          const int drafts = static_cast<int>((bits >> 32) % (ring_size - 2));
          chunks.push_back({request, done.at(request), done.at(request) + accepted.at(request) + drafts});
        }
        const IndexTables tables = layer.tables(chunks);
        const Tensor rows = random_tensor(bf16, {tables.qo_indptr.back() + 1, kProjectedWidth}, step);
        const auto in_call = [&](const TensorView& view, int request) {
          return rows_of(view, tables.qo_indptr[request], accepted.at(request));
        };
        const auto in_whole = [&](const TensorView& view, int request) {
          return rows_of(view, request * kTokens + done.at(request), accepted.at(request));
        };
        for (const int request : {0, 1}) copy(in_whole(all_rows, request), in_call(rows, request));
        const IndexPrepare op = layer.prepare(tables, rows);
        run_now(op);
        for (const int request : {0, 1}) {
          ASSERT_TRUE(same_bits(in_call(op.q_out, request), in_whole(expected.q_out, request)));
          done.at(request) += accepted.at(request);
        }
      }
      for (const int request : {0, 1}) {
        EXPECT_TRUE(same_bits(layer.keys(request, kTokens / 4), whole.keys(request, kTokens / 4)))
            << "rings of " << ring_size << ", chunks of up to " << longest;
      }
    }
  }
}

TEST_P(Indexer, PrepareWritesNothingForPaddingAndInvalidRows) {
  IndexLayer layer(device(), {.requests = 4, .max_tokens = 30, .page_size = 16});
  // Rows before a first token, rows past the table, a bad last page, and a ring that does not exist.
  IndexTables tables = layer.tables({{0, -2, 4}, {1, 24, 32}, {2, 0, 4}, {3, 2, 8}});
  tables.kv_last_page_len[2] = 17;
  tables.ring_ids[3] = 4;
  const IndexPrepare op = layer.prepare(tables, random_tensor(bf16, {25, kProjectedWidth}, 6));
  run_now(op);
  const auto kinds = [](const TensorView& view) {
    std::string letters;
    for (std::int64_t row = 0; row < view.shape[0]; ++row) {
      const Values values = values_of(rows_of(view, row));
      letters += all_nan(rows_of(view, row)) ? 'n' : (values == Values(values.size()) ? '0' : 'x');
    }
    return letters;
  };
  EXPECT_EQ(kinds(op.q_out), "00xxxxxxxxxxnnnnnnxxxxxx0");
  EXPECT_EQ(kinds(layer.keys(0, 8)), "xnnnnnnn");
  EXPECT_EQ(kinds(layer.keys(1, 8)), "nnnnnnxn");
  EXPECT_EQ(kinds(layer.keys(2, 8)), "nnnnnnnn");
  EXPECT_EQ(kinds(layer.keys(3, 8)), "nxnnnnnn");
  EXPECT_EQ(kinds(op.raw_keys), "nnxx");

  const Tensor before = Tensor::copy_of(layer.cache, Device::cpu());
  tables = layer.tables({{2, 0, 4}, {3, 0, 4}});
  tables.kv_indices = {-1, layer.pages};
  run_now(layer.prepare(tables, random_tensor(bf16, {8, kProjectedWidth}, 7)));
  tables = layer.tables({{2, 0, 4}, {3, 0, 4}});
  tables.qo_indptr[2] = 3;
  const IndexPrepare disordered = layer.prepare(tables, random_tensor(bf16, {8, kProjectedWidth}, 7));
  run_now(disordered);
  EXPECT_TRUE(all_nan(disordered.q_out));
  EXPECT_TRUE(same_bits(layer.cache, before));
}

TEST_P(Indexer, ScoresFollowTheWrittenOrder) {
  constexpr int kBlocks = 100;
  IndexLayer layer(device(), {.dtype = f16, .max_tokens = 4 * kBlocks});
  const Tensor keys = random_tensor(f16, {kBlocks, kIndexHeadSize}, 8);
  set_value(keys, 300, kNan);
  set_value(keys, 700, kInfinity);
  layer.set_keys(0, keys);
  const Tensor q = random_queries(f16, 1);
  std::vector<float> expected;
  for (std::int64_t block = 0; block < kBlocks; ++block) {
    const auto head = [&](std::int64_t index) {
      return std::max(tensor_core::chain(0.0F, q.as<F16>() + index * kIndexHeadSize,
                                         keys.as<F16>() + block * kIndexHeadSize, kIndexHeadSize),
                      0.0F);
    };
    expected.push_back(((head(0) + head(1)) + (head(2) + head(3))) *
                       static_cast<float>(1 / std::sqrt(128.0)));
  }
  const IndexScores op = layer.scores(layer.tables({{0, 4 * kBlocks - 1, 4 * kBlocks}}), q);
  run_now(op);
  EXPECT_TRUE(same_bits(op.scores, from_values(f32, {1, kBlocks}, expected)));
}

TEST_P(Indexer, ScoresMarkRowsAndPagesThatAreOutOfRange) {
  IndexLayer layer(device(), {.requests = 4, .max_tokens = 32, .page_size = 16});
  for (int request = 0; request < 4; ++request)
    layer.set_keys(request, random_tensor(bf16, {8, kIndexHeadSize}, 9));
  IndexTables tables = layer.tables({{0, -1, 4}, {1, 26, 30}, {2, 19, 20}, {3, 19, 20}});
  tables.kv_indices[3] = layer.pages;  // The first page of request 2.
  tables.kv_indptr[4] = 99;
  for (int& row : tables.qo_indptr) ++row;
  const Tensor q = random_queries(bf16, 13);
  for (const std::string_view variant : variants(layer.scores(tables, q))) {
    IndexScores op = layer.scores(tables, q);
    op.max_kv_length = 28;
    run_now(op, {.variant = variant});
    EXPECT_EQ(values_of(op.lengths), (Values{0, 0, 0, 0, 0, 1, 6, 7, -1, -1, 5, -1, 0}));
    EXPECT_TRUE(same_bits(rows_of(op.scores, 8, 2), poisoned(f32, {2, 8})));
    EXPECT_TRUE(
        same_bits(rows_of(op.scores, 10).slice(1, 0, 4), from_values(f32, {1, 4}, std::vector(4, kNan))));
    EXPECT_GE(values_of(rows_of(op.scores, 10))[4], 0);

    op.qo_indptr = layer.hold(from_integers({0, 5, 4, 6, 7}));
    run_now(op, {.variant = variant});
    EXPECT_EQ(values_of(op.lengths), Values(13, -1));

    op = layer.scores({}, q);
    run_now(op, {.variant = variant});
    EXPECT_EQ(values_of(op.lengths), Values(13, 0));
  }
}

TEST_P(Indexer, PlainDecodingHasTheBitsOfAPaddedBatchAndChecksEveryOffset) {
  constexpr int kRequests = 100;
  IndexLayer layer(device(), {});
  layer.set_keys(0, random_tensor(bf16, {128, kIndexHeadSize}, 11));
  std::vector<IndexChunk> chunks(kRequests);
  for (int i = 0; i < kRequests; ++i) chunks[i] = {0, 5 * i, 5 * i + 1};
  IndexTables tables = layer.tables(chunks);
  const Tensor q = random_queries(bf16, kRequests + 1);
  IndexSelect plain = layer.select(tables, rows_of(q, 0, kRequests), 8);
  plain.max_kv_length = 1 << 21;  // Pieces of 32 rows.
  const IndexSelect padded = layer.select(tables, q, 8);
  run_now(plain);
  run_now(padded);
  EXPECT_TRUE(same_bits(plain.blocks, rows_of(padded.blocks, 0, kRequests)));

  tables.qo_indptr[90] = 0;
  const IndexScores disordered = layer.scores(tables, rows_of(q, 0, kRequests));
  run_now(disordered);
  EXPECT_EQ(values_of(disordered.lengths), Values(kRequests, -1));
}

TEST(IndexSelectWorkspace, IsBoundedForAWholePromptOf256K) {
  if (!kHasCuda) GTEST_SKIP() << "only the kernels take a workspace";
  constexpr std::int64_t kTokens = 262144;
  const DryRun dry_run;
  std::uintptr_t address = 0;
  const auto made_up = [&](DType dtype, const Dims& shape) {
    address += std::uintptr_t{1} << 32;
    return TensorView::packed(std::bit_cast<void*>(address), dtype, shape, Device::cuda());
  };
  const IndexSelect op{made_up(bf16, {kTokens, kIndexHeads, kIndexHeadSize}),
                       made_up(bf16, {168, 392, kIndexHeadSize}),
                       made_up(i32, {2}),
                       made_up(i32, {2}),
                       made_up(i32, {168}),
                       made_up(i32, {1}),
                       made_up(i32, {kTokens, 512}),
                       kTokens};
  EXPECT_LT(plan(op).workspace_bytes, std::size_t{65} << 20);
}

TEST_P(Indexer, SelectIsTopKOfScoresInPiecesOfAnySize) {
  constexpr int kRows = 75;
  IndexLayer layer(device(), {.requests = 3});
  for (int request = 0; request < 3; ++request) {
    layer.set_keys(request, random_tensor(bf16, {128, kIndexHeadSize}, request));
  }
  const IndexTables tables = layer.tables({{0, 470, 515}, {1, 99, 100}, {2, 20, 45}});
  const Tensor q = random_queries(bf16, kRows);
  const IndexScores scores = layer.scores(tables, q);
  const TensorView expected = layer.hold(Tensor(i32, {kRows, 8}));
  run_now(scores);
  run_now(TopK{scores.scores, expected, scores.lengths});
  // The limit decides how many rows make a piece: all, 64 and 16.
  for (const int limit : {515, 1 << 20, 1 << 22}) {
    IndexSelect op = layer.select(tables, q, 8);
    op.max_kv_length = limit;
    run_now(op);
    EXPECT_TRUE(same_bits(op.blocks, expected)) << limit;
  }
}

TEST_P(Indexer, ReachesPagesPastTwoToThe31Elements) {
  constexpr int kTokens = 100;
  IndexLayer layer(device(), {.max_tokens = kTokens});
  const auto scores_with = [&](const IndexTables& tables) {
    const IndexPrepare prepare = layer.prepare(tables, random_tensor(bf16, {kTokens, kProjectedWidth}, 10));
    run_now(prepare);
    const IndexScores op = layer.scores(tables, prepare.q_out);
    run_now(op);
    return op.scores;
  };
  IndexTables tables = layer.tables({{0, 0, kTokens}});
  const TensorView expected = scores_with(tables);

  const int skipped = static_cast<int>((std::int64_t{1} << 31) / layer.cache.strides[0]) + 1;
  for (int& page : tables.kv_indices) page += skipped;
  layer.cache.shape[0] += skipped;
  const std::size_t bytes = layer.cache.span_bytes();
  const Tensor on_device(u8, {GetParam() ? static_cast<std::int64_t>(bytes) : 0}, device());
  // Only the pages that are touched take memory.
  void* on_host =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(on_host, MAP_FAILED);
  layer.cache.data = GetParam() ? on_device.view().data : on_host;
  EXPECT_TRUE(same_bits(scores_with(tables), expected));
  munmap(on_host, bytes);
}

template <class Op>
void expect_refusal(Op op, const std::function<void(Op&)>& spoil, const std::string& words) {
  spoil(op);
  EXPECT_TRUE(refuses([&] { run(op); }, words));
}

#define EXPECT_REFUSAL(good, change, words)            \
  expect_refusal<std::remove_const_t<decltype(good)>>( \
      good, [&](auto& op) { change; }, words)

TEST(IndexerRefusals, NameTheCause) {
  IndexLayer layer(Device::cpu(), {});
  const IndexTables tables = layer.tables({{0, 0, 8}});
  const IndexPrepare prepare = layer.prepare(tables, random_tensor(bf16, {8, kProjectedWidth}, 1));
  EXPECT_REFUSAL(prepare, op.q = op.q.slice(1, 0, 3), "q must have 4 heads");
  EXPECT_REFUSAL(prepare, op.k = op.k.slice(0, 0, 7), "k must have shape [8, 128]");
  EXPECT_REFUSAL(prepare, op.k_weight = {}, "k_weight is missing");
  EXPECT_REFUSAL(prepare, op.q_out = op.q_out.slice(0, 0, 7), "q_out must have shape");
  EXPECT_REFUSAL(prepare, op.q_out.data = op.q.data, "q_out must not overlap q");
  EXPECT_REFUSAL(prepare, op.raw_keys = op.raw_keys.slice(1, 0, 2), "must hold 3 to 256 keys, not 2");
  EXPECT_REFUSAL(prepare, op.raw_keys.dtype = f16, "raw_keys must be bf16");
  EXPECT_REFUSAL(prepare, op.raw_keys.data = op.index_cache.data, "must not overlap raw_keys");
  EXPECT_REFUSAL(prepare, op.ring_ids = op.ring_ids.slice(0, 0, 0), "ring_ids must have shape [1]");
  EXPECT_REFUSAL(prepare, op.rope_table = op.rope_table.slice(1, 0, 40), "multiple of 16");
  EXPECT_REFUSAL(prepare, op.epsilon = -1, "epsilon");

  const IndexScores scores = layer.scores(tables, prepare.q_out);
  EXPECT_REFUSAL(scores, op.q.dtype = f16, "q must be bf16");
  EXPECT_REFUSAL(scores, op.q.data = op.q.template as<Bf16>() + 1, "q must have rows aligned to 16 bytes");
  EXPECT_REFUSAL(scores, op.index_cache.dtype = f32, "index_cache must be bf16 or f16");
  EXPECT_REFUSAL(scores, op.index_cache = op.index_cache.slice(1, 0, 6), "multiple of 4 blocks");
  EXPECT_REFUSAL(scores, op.index_cache = op.index_cache.slice(2, 0, 64), "index_cache must have shape");
  EXPECT_REFUSAL(scores, op.kv_indptr = op.kv_indptr.slice(0, 0, 1), "kv_indptr must have shape [2]");
  EXPECT_REFUSAL(scores, op.kv_indices.device = Device::cuda(), "kv_indices is on");
  EXPECT_REFUSAL(scores, op.max_kv_length = 0, "max_kv_length must be from 1");
  EXPECT_REFUSAL(scores, op.max_kv_length = 516, "needs 129");
  EXPECT_REFUSAL(scores, op.scores = op.lengths, "scores must be f32");
  EXPECT_REFUSAL(scores, op.scores = op.scores.reshape({1024}), "scores must have rank 2");
  EXPECT_REFUSAL(scores, op.lengths.data = op.scores.data, "scores must not overlap lengths");

  const IndexSelect select = layer.select(tables, prepare.q_out, 2049);
  EXPECT_REFUSAL(select, op.max_kv_length = (1 << 22) + 1, "max_kv_length must be from 1 to 4194304");
  EXPECT_REFUSAL(select, op.max_kv_length = 8, "past the limit of 2048");
}

TEST_P(Indexer, TakesNoRows) {
  IndexLayer layer(device(), {});
  const Tensor q(bf16, {0, kIndexHeads, kIndexHeadSize});
  EXPECT_NO_THROW(run_now(layer.prepare({}, Tensor(bf16, {0, kProjectedWidth}))));
  EXPECT_NO_THROW(run_now(layer.scores({}, q)));
  EXPECT_NO_THROW(run_now(layer.select({}, q, 8)));
}

}  // namespace
}  // namespace samebits::testing
