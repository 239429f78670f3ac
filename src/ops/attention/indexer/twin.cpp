#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/parallel.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/attention/indexer/op.hpp"
#include "ops/attention/indexer/order.hpp"
#include "ops/attention/rope/order.hpp"

namespace samebits::indexer {

RowGroups group_rows(const Batch& batch, int most) {
  RowGroups groups;
  for (int request = 0; request < batch.requests; ++request) {
    const auto [in_order, run] = batch.entry(request);
    if (!in_order) return {.unowned_context = kInvalidRow};
    for (int skipped = 0; skipped < run.rows; skipped += most) groups.runs.push_back(run.part(skipped, most));
  }
  return groups;
}

namespace {

using Head = std::array<float, kIndexHeadSize>;

constexpr int kPrepareRows = 64;

Head load_head(const void* row, DType dtype) {
  Head head;
  for (int i = 0; i < kIndexHeadSize; ++i) {
    head[i] = row == nullptr ? filler(kInvalidRow) : load_float(row, dtype, i);
  }
  return head;
}

void store_head(void* row, DType dtype, const Head& head) {
  for (int i = 0; i < kIndexHeadSize; ++i) store_float(row, dtype, i, head[i]);
}

Head encode(const PrepareCall& call, Head x, const Matrix& weight, int position) {
  const float inverse =
      inverse_rms(sum_of_squares(x.data(), DType::f32, kIndexHeadSize), kIndexHeadSize, call.epsilon);
  for (int i = 0; i < kIndexHeadSize; ++i) {
    x[i] = scaled_by_norm(x[i], inverse, load_float(weight.data, weight.dtype, i));
  }
  const float* turns = call.rope_table.row<float>(position);
  const std::int64_t half = call.rope_table.columns / 2;
  for (std::int64_t i = 0; i < half; ++i) rotate_pair(x[i], x[half + i], turns[i], turns[half + i]);
  return x;
}

void write_queries(const PrepareCall& call, int row, int context) {
  for (int head = 0; head < kIndexHeads; ++head) {
    Head x;
    x.fill(filler(context));
    if (context > 0)
      x = encode(call, load_head(call.q.row(row, head), call.q.dtype), call.q_weight, context - 1);
    store_head(call.q_out.row(row, head), call.q_out.dtype, x);
  }
}

void write_block(const PrepareCall& call, const Run& run, int block) {
  const int page = call.batch.page_of(run, block);
  if (!call.batch.has_page(page)) return;
  const NewTokens tokens(call.batch, call.batch.entry(run.request).run);
  const int first = block * kIndexBlockTokens;
  std::array<Head, kIndexBlockTokens> keys;
  for (int i = 0; i < kIndexBlockTokens; ++i) {
    keys[i] = load_head(call.raw_key(tokens, call.ring_ids[run.request], first + i), call.k.dtype);
  }
  Head mean;
  for (int i = 0; i < kIndexHeadSize; ++i)
    mean[i] = block_mean(keys[0][i], keys[1][i], keys[2][i], keys[3][i]);
  store_head(call.batch.key(page, block), call.batch.cache.dtype, encode(call, mean, call.k_weight, first));
}

SAMEBITS_CPU_CLONES void write_rows(const PrepareCall& call, const Run& run) {
  for (int row = 0; row < run.rows; ++row) {
    const int context = call.batch.context(run, row);
    write_queries(call, run.first_row + row, context);
    if (context > 0 && context % kIndexBlockTokens == 0)
      write_block(call, run, context / kIndexBlockTokens - 1);
  }
}

void keep_latest_keys(const PrepareCall& call, const Run& request) {
  const int ring = call.ring_ids[request.request];
  if (!call.has_ring(ring)) return;
  const NewTokens tokens(call.batch, request);
  for (int position = call.first_kept(tokens); position < tokens.end; ++position) {
    std::memcpy(call.kept_key(ring, position), call.raw_key(tokens, ring, position),
                kIndexHeadSize * size_of(call.k.dtype));
  }
}

}  // namespace

void prepare_twin(const PrepareCall& call) {
  const RowGroups groups = group_rows(call.batch, kPrepareRows);
  parallel_for(std::ssize(groups.runs), 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) write_rows(call, groups.runs[i]);
  });
  for (const Run& request : group_rows(call.batch, call.batch.rows).runs) keep_latest_keys(call, request);
  for (int row = 0; row < call.batch.rows; ++row) {
    if (!groups.owns(row)) write_queries(call, row, groups.unowned_context);
  }
}

namespace {

constexpr int kScoreRows = 16;
constexpr int kTileBlocks = 64;

template <class Half>
void score_tile(const ScoreCall& call, const Run& run, int first_block, int blocks) {
  constexpr std::size_t kHeadBytes = kIndexHeadSize * sizeof(Half);
  std::array<Half, std::size_t{kTileBlocks} * kIndexHeadSize> keys;
  for (std::int64_t i = 0; i < blocks; ++i) {
    const int block = first_block + static_cast<int>(i);
    const int page = call.batch.page_of(run, block);
    if (call.batch.has_page(page)) {
      std::memcpy(&keys[i * kIndexHeadSize], call.batch.key(page, block), kHeadBytes);
    } else {
      std::fill_n(&keys[i * kIndexHeadSize], kIndexHeadSize, Half{kNan16});
    }
  }
  std::array<Half, std::size_t{kScoreRows} * kIndexHeads * kIndexHeadSize> queries;
  const std::int64_t heads = std::int64_t{run.rows} * kIndexHeads;
  for (std::int64_t i = 0; i < heads; ++i) {
    std::memcpy(&queries[i * kIndexHeadSize], call.q.row(run.first_row + i / kIndexHeads, i % kIndexHeads),
                kHeadBytes);
  }

  std::array<float, std::size_t{kScoreRows} * kIndexHeads * kTileBlocks> dots{};
  tensor_core::chains<Half>({queries.data(), heads, kIndexHeadSize}, {keys.data(), blocks, kIndexHeadSize},
                            kIndexHeadSize, dots.data(), kTileBlocks);
  for (int row = 0; row < run.rows; ++row) {
    const int visible = std::min(blocks, visible_blocks(call.batch.context(run, row)) - first_block);
    for (int i = 0; i < visible; ++i) {
      const auto dot = [&](int head) { return dots[(row * kIndexHeads + head) * kTileBlocks + i]; };
      call.scores_of(run.first_row + row)[first_block + i] = block_score(dot(0), dot(1), dot(2), dot(3));
    }
  }
}

}  // namespace

void scores_twin(const ScoreCall& call) {
  const RowGroups groups = group_rows(call.batch, kScoreRows);
  for (int row = call.batch.window_first; row < call.batch.window_end; ++row) {
    call.length_of(row) = visible_blocks(groups.unowned_context);
  }
  const auto score = call.q.dtype == DType::bf16 ? score_tile<Bf16> : score_tile<F16>;
  for (const Run& run : groups.runs) {
    for (int row = 0; row < run.rows; ++row) {
      call.length_of(run.first_row + row) = visible_blocks(call.batch.context(run, row));
    }
    const int blocks = visible_blocks(call.batch.reach(run));
    parallel_for(blocks, kTileBlocks, [&](std::int64_t first, std::int64_t end) {
      for (auto block = static_cast<int>(first); block < end; block += kTileBlocks) {
        score(call, run, block, std::min(kTileBlocks, blocks - block));
      }
    });
  }
}

}  // namespace samebits::indexer
