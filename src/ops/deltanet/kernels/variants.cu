// The schedules of a delta net. The workspace holds the delta rule's result, and then any staging.
#include "core/workspace.hpp"
#include "ops/deltanet/kernels/staged_kernel.cuh"
#include "ops/deltanet/op.hpp"

namespace samebits::deltanet {
namespace {

template <class Op>
std::size_t direct_bytes(const Op& op) {
  return round_up(NetCall::mixed_count(op) * sizeof(float), kAllocationAlignment);
}

template <class Op>
std::size_t staged_bytes(const Op& op) {
  return direct_bytes(op) + staging_bytes(NetCall(op, nullptr));
}

template <int ColumnsPerLane, class Op>
void direct(const Op& op, const Launch& launch) {
  const NetCall call(op, reinterpret_cast<float*>(launch.workspace.data()));
  if (call.requests.count > 0) launch_direct(call, ColumnsPerLane, launch.stream);
  launch_finish(call, /*beside_gemm=*/true, launch.stream);
}

template <int Heads, bool Bulk, class Op>
void staged(const Op& op, const Launch& launch) {
  const NetCall call(op, reinterpret_cast<float*>(launch.workspace.data()));
  if (call.requests.count > 0) {
    WorkspaceCursor memory(launch.workspace.data() + direct_bytes(op));
    const Staging staging(call, memory);
    launch_staging(call, staging, launch.stream);
    launch_shape<StagedShape<Heads, Bulk, std::is_same_v<Op, ChannelDeltaNet>>>(call, staging, launch.stream);
  }
  launch_finish(call, /*beside_gemm=*/false, launch.stream);
}

template <int Heads>
bool share_keys(const GatedDeltaNet& op) {
  return group_of(op) % Heads == 0;
}

}  // namespace

std::span<const Variant<ChannelDeltaNet>> channel_net_kernels() {
  static constexpr Variant<ChannelDeltaNet> kVariants[] = {
      {"direct_32", direct<1>, nullptr, direct_bytes},
      {"direct_128", direct<4>, nullptr, direct_bytes},
      {"staged_1", staged<1, true>, nullptr, staged_bytes, Sets::hopper},
      {"small_staged_1", staged<1, false>, nullptr, staged_bytes, Sets::portable},
  };
  return kVariants;
}

std::span<const Variant<GatedDeltaNet>> net_kernels() {
  static constexpr Variant<GatedDeltaNet> kVariants[] = {
      {"direct_32", direct<1>, nullptr, direct_bytes},
      {"direct_64", direct<2>, nullptr, direct_bytes},
      {"staged_1", staged<1, true>, nullptr, staged_bytes, Sets::hopper},
      {"staged_2", staged<2, true>, share_keys<2>, staged_bytes, Sets::hopper},
      {"staged_3", staged<3, true>, share_keys<3>, staged_bytes, Sets::hopper},
      {"small_staged_1", staged<1, false>, nullptr, staged_bytes, Sets::portable},
      {"small_staged_2", staged<2, false>, share_keys<2>, staged_bytes, Sets::portable},
  };
  return kVariants;
}

}  // namespace samebits::deltanet
