#include <array>
#include <cmath>
#include <cstring>

#include "core/parallel.hpp"
#include "ops/indexer/order.hpp"
#include "ops/indexer/prepare.hpp"
#include "ops/rope/order.hpp"

namespace samebits::indexer {
namespace {

using Head = std::array<float, kIndexHeadSize>;

constexpr int kTaskRows = 64;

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
  const RowGroups groups = group_rows(call.batch, kTaskRows);
  parallel_for(std::ssize(groups.runs), 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) write_rows(call, groups.runs[i]);
  });
  for (const Run& request : group_rows(call.batch, call.batch.rows).runs) keep_latest_keys(call, request);
  for (int row = 0; row < call.batch.rows; ++row) {
    if (!groups.owns(row)) write_queries(call, row, groups.unowned_context);
  }
}

}  // namespace samebits::indexer
