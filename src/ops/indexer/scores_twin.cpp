#include <algorithm>
#include <array>
#include <cstring>

#include "core/parallel.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/indexer/order.hpp"
#include "ops/indexer/scores.hpp"

namespace samebits::indexer {
namespace {

constexpr int kTaskRows = 16;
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
  std::array<Half, std::size_t{kTaskRows} * kIndexHeads * kIndexHeadSize> queries;
  const std::int64_t heads = std::int64_t{run.rows} * kIndexHeads;
  for (std::int64_t i = 0; i < heads; ++i) {
    std::memcpy(&queries[i * kIndexHeadSize], call.q.row(run.first_row + i / kIndexHeads, i % kIndexHeads),
                kHeadBytes);
  }

  std::array<float, std::size_t{kTaskRows} * kIndexHeads * kTileBlocks> dots{};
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
  const RowGroups groups = group_rows(call.batch, kTaskRows);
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
