// The variants of WindowAttention.
#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/window/kernels/key_loader.cuh"

template void samebits::attention::launch_merge(const samebits::window::Call&, const RowPartials&, Stream);

namespace samebits::window {
namespace {

bool shares_values(const WindowAttention& op) { return op.q.shape[2] == kSharedSize; }

void attend(const WindowAttention& op, const Launch& launch) {
  const Call call(op);
  switch (call.queries.key_size) {
    case 64:
      return attention::launch_rows<64, 64, KeyLoaders>(call, launch.numerics, launch);
    case 128:
      return attention::launch_rows<128, 128, KeyLoaders>(call, launch.numerics, launch);
    case 192:
      return attention::launch_rows<192, 128, KeyLoaders>(call, launch.numerics, launch);
    default:
      return attention::launch_rows<kSharedSize, kSharedSize, KeyLoaders>(call, launch.numerics, launch);
  }
}

constexpr Variant<WindowAttention> by_columns(std::string_view name) {
  return {name,
          attend_by_columns,
          attention::fits_columns<Call>,
          columns_workspace_bytes,
          Sets::hopper,
          attention::kOrderSince,
          attention::kSplit};
}

}  // namespace

std::span<const Variant<WindowAttention>> kernels() {
  static constexpr Variant<WindowAttention> kVariants[] = {
      {attention::kWalk, attend},
      {attention::kSplit, attend, nullptr, attention::split_workspace_bytes<Call>},
      {attention::kWalkWgmma, attend_by_warpgroups, shares_values, attention::totals_workspace_bytes<Call>,
       Sets::hopper, attention::kOrderSince, attention::kWalk},
      {attention::kSplitWgmma, attend_by_warpgroups, shares_values, attention::split_workspace_bytes<Call>,
       Sets::hopper, attention::kOrderSince, attention::kSplit},
      by_columns(attention::kColumns16),
      by_columns(attention::kColumns32)};
  return kVariants;
}

std::string_view choose(const WindowAttention& op) { return attention::choose_rows(Call(op), op.q.device); }

}  // namespace samebits::window
