#include "ops/moe/exl3/kernels/layer.hpp"

#include <algorithm>
#include <numeric>

#include "core/kernel_set.hpp"
#include "ops/moe/exl3/op.hpp"

namespace samebits::exl3_moe {

namespace {

bool activates_in_fc1(const moe::Call& call, Tiling tiling) {
  return tiling.rows >= kTallRows && !call.captures_fc1();
}

}  // namespace

moe::Call call_in_parts(const Exl3Moe& op, Tiling tiling) {
  moe::Call call = moe::call_of(op.tokens, sizes_of(op));
  if (activates_in_fc1(call, tiling) || is_portable(op.tokens.out.device)) return call;
  // Halves need no more room than the variant that prefill takes.
  constexpr int kLeastPartRoutes = 8192;
  const int half = ceil_div(std::min(call.tokens(), call.capacity), 2);
  call.capacity = std::min(call.capacity, std::max(half, ceil_div(kLeastPartRoutes, call.slots.value)));
  return call;
}

std::size_t workspace_bytes(const Exl3Moe& op) {
  const auto bytes = [&](moe::Call call, Tiling tiling) {
    call.fc1 = call.activated = {};
    WorkspaceCursor counter;
    layer_of(op.experts, call, tiling, counter);
    return counter.bytes();
  };
  return std::max(bytes(moe::call_of(op.tokens, sizes_of(op)), {kTallRows}),
                  bytes(call_in_parts(op, {kShortRows}), {kShortRows}));
}

Layer layer_of(const Exl3ExpertViews& experts, const moe::Call& part, Tiling tiling,
               WorkspaceCursor& workspace) {
  const auto hidden = static_cast<int>(experts.hidden_scales.shape[2]);
  const auto intermediate = static_cast<int>(experts.intermediate_scales.shape[2]);
  const std::int64_t rows = part.routes();
  const std::int64_t sum_rows =
      std::max(rows, exl3::kMaxSegments * std::min<std::int64_t>(rows, kMaxSplitRoutes));

  moe::Packing packing = moe::Packing::in(workspace, part, tiling.rows);
  // Tasks are dealt out in order, and a lower one takes less time.
  packing.tallest_first = true;
  const bool activates = activates_in_fc1(part, tiling);
  const bool x_in_vecs = part.x.rows_aligned(16) && part.x.columns % 8 == 0;
  const bool gathers = activates && x_in_vecs && part.x.dtype != DType::f32;
  auto* sources = workspace.take<int>(rows);
  auto* counters = workspace.take<int>(moe::Packing::max_blocks(part, kTallRows) + 1);
  if (gathers) {
    packing.sources = sources;
    packing.counters = counters;
  }
  // FC2 takes over FC1's memory, each part of which is dead by the time that it is written again:
  //
  //   FC1   input | sums            or, if it activates,   input | the gate's sums | FC2's input
  //   FC2   input | sums                                   sums                    | input
  const std::int64_t fc2_input_bytes = rows * intermediate * 2;
  const std::int64_t fc1_sums = std::max(rows * hidden * 4, activates ? 0 : fc2_input_bytes);
  const std::int64_t fc2_input = activates ? fc1_sums + rows * intermediate * 4 : 0;
  const std::int64_t fc2_sums = activates ? 0 : fc2_input_bytes;
  auto* memory = workspace.take<std::byte>(
      activates ? fc2_input + fc2_input_bytes
                : std::max(fc1_sums + sum_rows * intermediate * 8, fc2_sums + sum_rows * hidden * 4));
  const auto at = [&](std::int64_t offset) { return memory == nullptr ? nullptr : memory + offset; };
  const auto product = [&](bool is_fc1, bool split, int outputs) {
    const int columns = is_fc1 && !activates ? 2 * outputs : outputs;
    return Product{.is_fc1 = is_fc1,
                   .split = split,
                   .activates = is_fc1 && activates,
                   .gathers = is_fc1 && gathers,
                   .segments = exl3::kMaxSegments,
                   .column_groups = Divisor::of(ceil_div(outputs, kTaskColumns)),
                   .input = at(is_fc1 ? 0 : fc2_input),
                   .k_block_bytes = rows * kKBlockRowBytes,
                   .sums = reinterpret_cast<float*>(at(is_fc1 ? fc1_sums : fc2_sums)),
                   .columns = columns,
                   .segment_size = rows * columns};
  };
  // A call that fills tall tiles has threads to spare, which then set up once for several blocks.
  const auto runs = [&](int columns) {
    const int blocks = columns / exl3::kHadamardSize;
    const int length = tiling.rows >= kTallRows ? std::gcd(blocks, 4) : 1;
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
          .x_in_vecs = x_in_vecs,
          .finished_blocks = workspace.take<unsigned>(kCountedPhases)};
}

}  // namespace samebits::exl3_moe
