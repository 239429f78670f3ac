// The variants of latent attention.
#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/latent/kernels/row_loader.cuh"

template void samebits::attention::launch_merge(const samebits::latent::Call&, const RowPartials&, Stream);

namespace samebits::latent {
namespace {

void attend(const LatentAttention& op, const Launch& launch) {
  attention::launch_rows<kLatentRowSize, kLatentSize, RowLoaders>(Call(op), attention::kOrderSince, launch);
}

constexpr Variant<LatentAttention> by_columns(std::string_view name) {
  return {name, attend_by_columns, attention::fits_columns<Call>, columns_workspace_bytes, Sets::hopper};
}

}  // namespace

std::span<const Variant<LatentAttention>> attention_variants() {
  static constexpr Variant<LatentAttention> kVariants[] = {
      {attention::kWalk, attend},
      {attention::kSplit, attend, nullptr, attention::split_workspace_bytes<Call>},
      {attention::kWalkWgmma, attend_by_warpgroups, nullptr, attention::totals_workspace_bytes<Call>,
       Sets::hopper},
      {attention::kSplitWgmma, attend_by_warpgroups, nullptr, attention::split_workspace_bytes<Call>,
       Sets::hopper},
      by_columns(attention::kColumns16),
      by_columns(attention::kColumns32)};
  return kVariants;
}

std::string_view choose_attention(const LatentAttention& op) {
  return attention::choose_rows(Call(op), op.q.device);
}

}  // namespace samebits::latent
