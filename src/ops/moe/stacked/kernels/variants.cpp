// Fp8Moe and DenseMoe on a GPU: packing, gather, FC1, activation, FC2 and combine, as dependent launches.
#include "ops/moe/stacked/op.hpp"

#if SAMEBITS_HAS_CUDA
#include <array>
#include <vector>

#include "ops/gemm/kernels/grouped_product.hpp"
#include "ops/moe/stacked/kernels/activating_product.hpp"
#include "ops/moe/stacked/kernels/by_route.hpp"
#include "ops/moe/stacked/kernels/operands.hpp"
#include "samebits/fp8.hpp"

namespace samebits::moe {
namespace {

// FC2's operand and sums take the place of FC1's. If FC1 has no sums, its operand lies in their place.
class Buffers {
 public:
  Buffers(WorkspaceCursor& workspace, const StackedLayer& layer, const Call& call)
      : layer_(layer), rows_(call.routes() + kSpareRows) {
    const Sizes sizes = layer.sizes();
    const std::int64_t widest = padded(std::max(sizes.hidden, sizes.intermediate));
    const std::int64_t values_bytes = rows_ * widest * static_cast<std::int64_t>(size_of(layer.format()));
    values_[0] = workspace.take<std::byte>(values_bytes);
    for (std::byte*& scales : scales_)
      scales = workspace.take<std::byte>(layer.format() == DType::e4m3 ? rows_ * scale_row_bytes(widest) : 0);
    values_[1] = sums_ = workspace.take<std::byte>(
        std::max(values_bytes,
                 call.routes() * std::max(2 * padded(sizes.intermediate), padded(sizes.hidden)) * kF32Bytes));
    claimed_ = workspace.take<int>(2);
    sources_ = workspace.take<int>(call.routes());
  }

  [[nodiscard]] int* sources() const { return sources_; }

  [[nodiscard]] PackedOperand operand(std::int64_t width, bool among_sums = false) const {
    const DType format = layer_.format();
    const int place = among_sums ? 1 : 0;
    return {
        {values_.at(place), rows_, width, padded(width) * static_cast<std::int64_t>(size_of(format)), format},
        {scales_.at(place), rows_, fp8_blocks(width), scale_row_bytes(width)},
        layer_.ue8m0,
        claimed_ + place};
  }

  // Number `index` of `count` results that lie side by side.
  [[nodiscard]] Matrix sums(std::int64_t width, int index, int count) const {
    const std::int64_t bytes = padded(width) * kF32Bytes;
    return {sums_ + index * bytes, rows_ - kSpareRows, width, count * bytes};
  }

  [[nodiscard]] Matrix routes(DType dtype) const {
    const std::int64_t width = layer_.sizes().hidden;
    return {sums_, rows_ - kSpareRows, width, padded(width) * static_cast<std::int64_t>(size_of(dtype)),
            dtype};
  }

 private:
  // The last block's box ends in these, since rows out of bounds are slow to fetch.
  static constexpr std::int64_t kSpareRows = 64;
  static constexpr std::int64_t kF32Bytes = sizeof(float);

  static std::int64_t padded(std::int64_t width) { return round_up(width, kFp8Block); }
  static std::int64_t scale_row_bytes(std::int64_t width) {
    return round_up(fp8_blocks(width), 4) * kF32Bytes;
  }

  const StackedLayer& layer_;
  std::int64_t rows_;
  std::array<std::byte*, 2> values_{};
  std::array<std::byte*, 2> scales_{};
  std::byte* sums_;
  int* claimed_;
  int* sources_;
};

grouped::Projection projection_of(const StackedWeights& weights, const Matrix& out) {
  const auto if_given = [](const std::optional<TensorView>& view) {
    return view ? gemm::as_stack(*view) : gemm::Stack{};
  };
  return {gemm::as_stack(weights.weight), if_given(weights.scale), if_given(weights.bias), out};
}

void launch_part(const StackedLayer& layer, const Call& call, const grouped::Schedule& schedule,
                 const Launch& launch) {
  // An expert has a row for each token at most, unless a token repeats an id, which only makes more blocks.
  const int block_rows = schedule.block_rows(call.tokens());
  WorkspaceCursor workspace(launch.workspace.data());
  const Packing packing = Packing::in(workspace, call, block_rows);
  const Buffers buffers(workspace, layer, call);
  const auto product = [&](const PackedOperand& a, std::span<const grouped::Projection> projections) {
    const grouped::BlockList list{packing.blocks, packing.block_count, Packing::max_blocks(call, block_rows),
                                  block_rows,     a.claimed,           true};
    return grouped::Product{a.values, a.scale, projections, call.experts(), list};
  };
  const Sizes sizes = layer.sizes();
  const PackedOperand x = buffers.operand(sizes.hidden, schedule.pairs);
  const PackedOperand activated = buffers.operand(sizes.intermediate);
  const Matrix down = buffers.routes(layer.route_dtype(launch.numerics));

  launch_packing(call, packing, launch.stream);
  if (schedule.pairs) {
    launch_token_rows(call, packing, x, buffers.sources(), launch.stream);
    const std::array both{projection_of(layer.gate, activated.values),
                          projection_of(layer.up, activated.values)};
    grouped::Product fc1 = product(x, both);
    fc1.sources = buffers.sources();
    launch_activating_product(fc1, call.activation, activated, launch);
  } else {
    launch_gather(call, packing, x, gemm::as_stack(layer.gate.weight), launch.stream);
    const std::array both{projection_of(layer.gate, buffers.sums(sizes.intermediate, 0, 2)),
                          projection_of(layer.up, buffers.sums(sizes.intermediate, 1, 2))};
    grouped::launch_product(product(x, both), schedule, launch);
    launch_activation(call, packing, both[0].out, both[1].out, activated, launch.stream);
  }
  constexpr grouped::Schedule kAfterPairs{.shape = grouped::kMiddleTile, .claims_tiles = true};
  grouped::launch_product(product(activated, std::array{projection_of(layer.down, down)}),
                          schedule.pairs ? kAfterPairs : schedule, launch);
  launch_combine(call, packing, down, launch.stream);
}

template <class Op>
void launch_layer(const Op& op, const grouped::Schedule& schedule, const Launch& launch) {
  const StackedLayer layer = layer_of(op);
  call_of(op.tokens, layer.sizes()).for_each_part([&](const Call& part) {
    launch_part(layer, part, schedule, launch);
  });
}

template <class Op>
std::size_t workspace_bytes(const Op& op) {
  const StackedLayer layer = layer_of(op);
  const Call call = call_of(op.tokens, layer.sizes());
  WorkspaceCursor workspace;
  Packing::in(workspace, call, grouped::kShortTile.max_rows);
  const Buffers buffers(workspace, layer, call);
  return workspace.bytes();
}

}  // namespace

template <class Op>
std::span<const Variant<Op>> stacked_variants() {
  static const std::vector<Variant<Op>> all = [] {
    const auto packed = grouped::variants_of<Op, launch_layer>(workspace_bytes);
    std::vector list(packed.begin(), packed.end());
    list.push_back(
        {kByRoute, [](const Op& op, const Launch& launch) { launch_by_route(layer_of(op), {}, launch); },
         [](const Op& op) { return fits_by_route(layer_of(op)); }, workspace_bytes<Op>, Sets::hopper});
    list.push_back({kActivatingSchedule.name,
                    [](const Op& op, const Launch& launch) { launch_layer(op, kActivatingSchedule, launch); },
                    [](const Op& op) { return !call_of(op.tokens, layer_of(op).sizes()).captures_fc1(); },
                    workspace_bytes<Op>, Sets::hopper});
    return list;
  }();
  return all;
}

template std::span<const Variant<Fp8Moe>> stacked_variants();
template std::span<const Variant<DenseMoe>> stacked_variants();

}  // namespace samebits::moe
#endif
