#include "ops/gemm/exl3/order.hpp"
#include "ops/moe/call.hpp"
#include "ops/moe/exl3/op.hpp"

namespace samebits::exl3_moe {
namespace {

const TableEntry& entry_of(const Exl3ExpertViews& experts, int expert, int projection) {
  return experts.table.as<const TableEntry>()[expert * kProjections + projection];
}

}  // namespace

Exl3Linear linear_of(const Exl3ExpertViews& experts, int expert, int projection) {
  const TableEntry& entry = entry_of(experts, expert, projection);
  const auto scales = [&](const TensorView& all, std::int64_t size) {
    return all.slice(0, expert, 1).slice(1, projection, 1).slice(2, 0, size).reshape({size});
  };
  Exl3Linear linear{.suh = scales(experts.hidden_scales, experts.hidden_scales.shape[2]),
                    .svh = scales(experts.intermediate_scales, entry.intermediate),
                    .codebook = experts.codebook,
                    .input_exponent = entry.input_exponent};
  if (projection == kDown) std::swap(linear.suh, linear.svh);
  const std::int64_t outputs = linear.svh.shape[0];
  const Dims tiles{linear.suh.shape[0] / exl3::kTileSize, outputs / exl3::kTileSize,
                   std::int64_t{8} * entry.half_bits};
  linear.trellis =
      experts.trellises.slice(0, entry.start * kTrellisUnitBytes / 2, tiles.product()).reshape(tiles);
  if (experts.bias) {
    const std::int64_t first = projection * experts.intermediate_scales.shape[2];
    linear.bias = experts.bias->slice(0, expert, 1).slice(1, first, outputs).reshape({outputs});
  }
  return linear;
}

void run_twin(const Exl3Moe& op) {
  moe::run_twin(moe::call_of(op.tokens, sizes_of(op)),
                {[&](int expert) { return entry_of(op.experts, expert, kGate).intermediate; },
                 [&](int expert, moe::Projection projection, const TensorView& x, const TensorView& out) {
                   Exl3Linear linear = linear_of(op.experts, expert, static_cast<int>(projection));
                   linear.x = x;
                   linear.out = out;
                   run(linear);
                 }});
}

}  // namespace samebits::exl3_moe
