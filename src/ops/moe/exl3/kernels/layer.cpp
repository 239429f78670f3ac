#include "ops/moe/exl3/kernels/layer.hpp"

#include <algorithm>
#include <numeric>

#include "ops/moe/exl3/op.hpp"

namespace samebits::exl3_moe {

std::size_t workspace_bytes(const Exl3Moe& op) {
  WorkspaceCursor counter;
  layer_of(op.experts, moe::call_of(op.tokens, sizes_of(op)), {.rows = 8}, counter);
  return counter.bytes();
}

Layer layer_of(const Exl3ExpertViews& experts, const moe::Call& part, Tiling tiling,
               WorkspaceCursor& workspace) {
  const auto hidden = static_cast<int>(experts.hidden_scales.shape[2]);
  const auto intermediate = static_cast<int>(experts.intermediate_scales.shape[2]);
  const std::int64_t rows = part.routes();
  const std::int64_t sum_rows =
      std::max(rows, exl3::kMaxSegments * std::min<std::int64_t>(rows, kMaxSplitRoutes));

  moe::Packing packing = moe::Packing::in(workspace, part, tiling.rows);
  // Tasks are dealt out in turns, and a lower one takes less time.
  packing.tallest_first = true;
  // FC2 takes over FC1's buffers: each is dead by the time that it is written again.
  auto* input = workspace.take<std::byte>(rows * std::max(2 * hidden, intermediate) * 2);
  auto* sums = workspace.take<float>(sum_rows * std::max(2 * intermediate, hidden));
  // FC1 then still reads its input as it writes FC2's, so the two change places. Only the gate has sums.
  const bool activates =
      tiling.rows == kTallRows && part.fc1.data == nullptr && part.activated.data == nullptr;
  auto* after_gates = reinterpret_cast<std::byte*>(sums == nullptr ? nullptr : sums + rows * intermediate);
  const auto product = [&](bool is_fc1, bool split, int outputs) {
    const int columns = is_fc1 && !activates ? 2 * outputs : outputs;
    const bool is_swapped = activates && !is_fc1;
    return Product{.is_fc1 = is_fc1,
                   .split = split,
                   .activates = is_fc1 && activates,
                   .segments = exl3::kMaxSegments,
                   .column_groups = Divisor::of(ceil_div(outputs, kTaskColumns)),
                   .input = is_swapped ? after_gates : input,
                   .k_block_bytes = rows * kKBlockRowBytes,
                   .sums = is_swapped ? reinterpret_cast<float*>(input) : sums,
                   .columns = columns,
                   .segment_size = rows * columns};
  };
  // A call that fills tall tiles has threads to spare, which then set up once for several blocks.
  const auto runs = [&](int columns) {
    const int blocks = columns / exl3::kHadamardSize;
    const int length = tiling.rows == kTallRows ? std::gcd(blocks, 4) : 1;
    return Runs{length, Divisor::of(blocks / length)};
  };
  return {.call = part,
          .packing = packing,
          .experts = {.trellises = experts.trellises.as<const std::byte>(),
                      .table = experts.table.as<const TableEntry>(),
                      .hidden_scales = experts.hidden_scales.as<const F16>(),
                      .intermediate_scales = experts.intermediate_scales.as<const F16>(),
                      .bias = experts.bias ? experts.bias->as<const float>() : nullptr,
                      .hidden = hidden,
                      .intermediate = intermediate,
                      .max_half_bits = experts.max_half_bits,
                      .codebook = exl3::Codebook::of(experts.codebook)},
          .fc1 = product(true, tiling.split != Split::none, intermediate),
          .fc2 = product(false, tiling.split == Split::both, hidden),
          .hidden_blocks = Divisor::of(hidden / exl3::kHadamardSize),
          .input_runs = runs(hidden),
          .activation_runs = runs(intermediate),
          .max_blocks = moe::Packing::max_blocks(part, tiling.rows),
          .x_in_vecs = part.x.rows_aligned(16) && part.x.columns % 8 == 0,
          .finished_blocks = workspace.take<unsigned>(kCountedPhases)};
}

}  // namespace samebits::exl3_moe
