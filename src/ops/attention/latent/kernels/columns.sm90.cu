#include "ops/attention/kernels/row_columns.cuh"
#include "ops/attention/latent/kernels/groups.cuh"

extern template void samebits::attention::launch_merge(const samebits::latent::Call&, const RowPartials&,
                                                       Stream);

namespace samebits::latent {

void attend_by_columns(const LatentAttention& op, const Launch& launch) {
  using attention::row_columns::launch_columns;
  const Call call(op);
  if (call.format == RowFormat::plain)
    return launch_columns<kLatentRowSize, Groups<RowFormat::plain>>(call, launch);
  if (call.format == RowFormat::fp8)
    return launch_columns<kLatentRowSize, Groups<RowFormat::fp8>>(call, launch);
  launch_columns<kLatentRowSize, Groups<RowFormat::nvfp4>>(call, launch);
}

std::size_t columns_workspace_bytes(const LatentAttention& op) {
  return attention::row_columns::workspace_bytes(Call(op));
}

}  // namespace samebits::latent
