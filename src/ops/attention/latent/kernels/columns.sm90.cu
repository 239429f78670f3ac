#include "ops/attention/kernels/row_columns.cuh"
#include "ops/attention/latent/kernels/groups.cuh"

extern template void samebits::attention::launch_merge(const samebits::latent::Call&, const RowPartials&,
                                                       Stream);

namespace samebits::latent {

void attend_by_columns(const LatentAttention& op, const Launch& launch) {
  attention::row_columns::launch<kLatentRowSize, Groups>(Call(op), launch);
}

std::size_t columns_workspace_bytes(const LatentAttention& op) {
  return attention::row_columns::workspace_bytes(Call(op));
}

}  // namespace samebits::latent
