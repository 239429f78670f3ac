// The schedules of a delta net. The workspace holds the delta rule's result, and then any staging.
#include "core/gpu.hpp"
#include "ops/deltanet/op.hpp"

namespace samebits::deltanet {
namespace {

template <class Op>
std::size_t direct_bytes(const Op& op) {
  return round_up(NetCall::mixed_count(op) * sizeof(float), kAllocationAlignment);
}

template <class Op>
std::size_t staged_bytes(const Op& op) {
  return direct_bytes(op) + staging_bytes(NetCall(op, nullptr, kChunksSince));
}

template <int Columns, class Op>
void direct(const Op& op, const Launch& launch) {
  const NetCall call(op, reinterpret_cast<float*>(launch.workspace.data()), launch.numerics);
  if (call.requests.count > 0)
    call.in_quads() ? launch_quads(call, launch.stream) : launch_direct(call, Columns, launch.stream);
  launch_finish(call, /*beside_gemm=*/true, launch.stream);
}

constexpr int kOnWgmma = 0;  // In place of a block's columns.

template <int Columns, class Op>
void staged(const Op& op, const Launch& launch) {
  const NetCall call(op, reinterpret_cast<float*>(launch.workspace.data()), launch.numerics);
  std::byte* staging = launch.workspace.data() + direct_bytes(op);
  if (call.requests.count > 0) {
    Columns == kOnWgmma ? launch_staged_wgmma(call, staging, launch.stream)
                        : launch_staged(call, Columns, staging, launch.stream);
  }
  launch_finish(call, /*beside_gemm=*/false, launch.stream);
}

}  // namespace

std::span<const Variant<ChannelDeltaNet>> channel_net_kernels() {
  static constexpr Variant<ChannelDeltaNet> kVariants[] = {
      {"direct_64", direct<64>, nullptr, direct_bytes},
      {"staged_64", staged<64>, nullptr, staged_bytes},
      {"staged_wgmma", staged<kOnWgmma>, nullptr, staged_bytes, Sets::hopper},
  };
  return kVariants;
}

std::span<const Variant<GatedDeltaNet>> net_kernels() {
  static constexpr Variant<GatedDeltaNet> kVariants[] = {
      {"direct_32", direct<32>, nullptr, direct_bytes},
      {"direct_64", direct<64>, nullptr, direct_bytes, Sets::both, kChunksSince, "direct_32"},
      {"staged_32", staged<32>, nullptr, staged_bytes, Sets::both, kChunksSince, "direct_32"},
      {"staged_64", staged<64>, nullptr, staged_bytes, Sets::both, kChunksSince, "direct_32"},
      {"staged_wgmma", staged<kOnWgmma>, nullptr, staged_bytes, Sets::hopper, kChunksSince, "direct_32"},
  };
  return kVariants;
}

}  // namespace samebits::deltanet
