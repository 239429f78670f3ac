// The variants of latent attention.
#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/latent/kernels/row_loader.cuh"
#include "ops/attention/latent/partials.hpp"
#include "ops/rowwise/kernels/by_item.cuh"

template void samebits::attention::launch_merge(const samebits::latent::Call&, const RowPartials&, Stream);

namespace samebits::latent {
namespace {

void attend_narrowly(const Call& call, const Launch& launch) {
  attention::launch_rows<kLatentRowSize, kLatentSize, RowLoaders>(call, attention::kOrderSince, launch);
}

template <auto Attend>
void attend(const LatentAttention& op, const Launch& launch) {
  Attend(Call(op), launch);
}

template <auto Attend>
void leave_partials(const LatentPartials& op, const Launch& launch) {
  Attend(call_of(op), launch);
}

constexpr Variant<LatentAttention> by_columns(std::string_view name) {
  return {name, attend_by_columns, attention::fits_columns<Call>, columns_workspace_bytes, Sets::hopper};
}

}  // namespace

std::span<const Variant<LatentAttention>> attention_variants() {
  static constexpr Variant<LatentAttention> kVariants[] = {
      {attention::kWalk, attend<attend_narrowly>},
      {attention::kSplit, attend<attend_narrowly>, nullptr, attention::split_workspace_bytes<Call>},
      {attention::kWalkWgmma, attend<attend_by_warpgroups>, nullptr, attention::totals_workspace_bytes<Call>,
       Sets::hopper},
      {attention::kSplitWgmma, attend<attend_by_warpgroups>, nullptr, attention::split_workspace_bytes<Call>,
       Sets::hopper},
      by_columns(attention::kColumns16),
      by_columns(attention::kColumns32)};
  return kVariants;
}

std::string_view choose_attention(const LatentAttention& op) {
  return attention::choose_rows(Call(op), op.q.device);
}

std::span<const Variant<LatentPartials>> partials_variants() {
  static constexpr Variant<LatentPartials> kVariants[] = {
      {attention::kSplit, leave_partials<attend_narrowly>},
      {attention::kSplitWgmma, leave_partials<attend_by_warpgroups>, nullptr, nullptr, Sets::hopper}};
  return kVariants;
}

std::string_view choose_partials(const LatentPartials& op) {
  const Call call = call_of(op);
  return attention::takes_wide_blocks(call.queries, call.partials.segments, op.q.device)
             ? attention::kSplitWgmma
             : attention::kSplit;
}

std::span<const Variant<LatentMerge>> merge_variants() { return variant_by_item<LatentMerge, MergeRule>(); }

}  // namespace samebits::latent
