// The sampler's variants, which differ only in how many blocks share a row.
#include "core/launch.cuh"
#include "ops/sampling/kernels.hpp"
#include "ops/sampling/sample_kernel.cuh"

namespace samebits {
namespace sampling {
namespace {

template <bool Vector>
__global__ void __launch_bounds__(kThreads) sample_rows(const __grid_constant__ Call call, int blocks) {
  __shared__ BlockMemory memory;
  ptx::allow_next_kernel();
  sample_as_team<Vector>(call, blocks, memory);
}

template <int Blocks>
void launch_rows(const Sample& op, const Launch& launch) {
  const Call call(op);
  const Grid grid{.blocks = dim3(call.logits.rows * Blocks), .threads = dim3(kThreads), .cluster = Blocks};
  if (whole_aligned_octets(call.logits.columns, call.logits)) {
    launch_kernel<sample_rows<true>>(grid, launch.stream, call, Blocks);
  } else {
    launch_kernel<sample_rows<false>>(grid, launch.stream, call, Blocks);
  }
}

// A block without tokens would only delay the others.
template <int Blocks>
bool has_work_for_cluster(const Sample& op) {
  return op.logits.shape[1] >= Blocks * kWarpLanes * kOctet && op.logits.shape[0] <= INT32_MAX / Blocks;
}

template <int Blocks>
constexpr Variant<Sample> cluster_variant(std::string_view name) {
  static_assert(Blocks <= kMaxBlocks);
  return {name, launch_rows<Blocks>, has_work_for_cluster<Blocks>};
}

constexpr Variant<Sample> kVariants[] = {
    cluster_variant<8>("cluster_8"),
    cluster_variant<4>("cluster_4"),
    cluster_variant<2>("cluster_2"),
    {"block", launch_rows<1>},
};

}  // namespace
}  // namespace sampling

std::span<const Variant<Sample>> sample_kernels() { return sampling::kVariants; }

}  // namespace samebits
