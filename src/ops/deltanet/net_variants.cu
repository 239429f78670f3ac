// The schedules of a delta net. The workspace holds the delta rule's result, and then any staging.
#include "core/workspace.hpp"
#include "ops/deltanet/backends.hpp"

namespace samebits::deltanet {
namespace {

std::size_t direct_bytes(const GatedDeltaNet& op) {
  return round_up(NetCall::mixed_count(op) * sizeof(float), kAllocationAlignment);
}

std::size_t staged_bytes(const GatedDeltaNet& op) {
  return direct_bytes(op) + staging_bytes(NetCall(op, nullptr));
}

template <int ColumnsPerLane>
void direct(const GatedDeltaNet& op, const Launch& launch) {
  const NetCall call(op, reinterpret_cast<float*>(launch.workspace.data()));
  if (call.requests.count > 0) launch_direct(call, ColumnsPerLane, launch.stream);
  launch_finish(call, /*beside_gemm=*/true, launch.stream);
}

template <int Heads>
void staged(const GatedDeltaNet& op, const Launch& launch) {
  const NetCall call(op, reinterpret_cast<float*>(launch.workspace.data()));
  if (call.requests.count > 0)
    launch_staged(call, Heads, launch.workspace.data() + direct_bytes(op), launch.stream);
  launch_finish(call, /*beside_gemm=*/false, launch.stream);
}

template <int Heads>
bool share_keys(const GatedDeltaNet& op) {
  return group_of(op) % Heads == 0;
}

}  // namespace

std::span<const Variant<GatedDeltaNet>> net_kernels() {
  static constexpr Variant<GatedDeltaNet> kVariants[] = {
      {"direct_32", direct<1>, nullptr, direct_bytes},
      {"direct_64", direct<2>, nullptr, direct_bytes},
      {"staged_1", staged<1>, nullptr, staged_bytes},
      {"staged_2", staged<2>, share_keys<2>, staged_bytes},
      {"staged_3", staged<3>, share_keys<3>, staged_bytes},
  };
  return kVariants;
}

}  // namespace samebits::deltanet
