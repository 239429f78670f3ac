// The variants of the greedy choice and of the sampler, which differ only in how many blocks share a row.
#include "ops/select/sampling/kernels/greedy_kernel.cuh"
#include "ops/select/sampling/kernels/sample_kernel.cuh"
#include "ops/select/sampling/op.hpp"

namespace samebits {
namespace {

bool has_work_for_greedy_cluster(const GreedyChoice& op) {
  return op.logits.shape[1] > greedy::kThreads && op.logits.shape[0] <= INT32_MAX / greedy::kClusterBlocks;
}

template <int Blocks>
void launch_sampler(const Sample& op, const Launch& launch) {
  static_assert(Blocks <= sampling::kMaxBlocks);
  sampling::launch_rows<(Blocks > 1)>(op, Blocks, launch.stream);
}

// A block without tokens would only delay the others.
template <int Blocks>
bool has_work_for_cluster(const Sample& op) {
  return op.logits.shape[1] >= Blocks * kWarpLanes * kVecSize && op.logits.shape[0] <= INT32_MAX / Blocks;
}

template <int Blocks>
constexpr Variant<Sample> cluster_variant(std::string_view name) {
  return only_in<Sample>(Sets::hopper, {name, launch_sampler<Blocks>, has_work_for_cluster<Blocks>});
}

}  // namespace

std::span<const Variant<GreedyChoice>> greedy_choice_kernels() {
  static constexpr Variant<GreedyChoice> kVariants[] = {
      only_in<GreedyChoice>(Sets::hopper, {"cluster", greedy::launch_choice<greedy::kClusterBlocks>,
                                           has_work_for_greedy_cluster}),
      {"block", greedy::launch_choice<1>},
  };
  return kVariants;
}

std::span<const Variant<Sample>> sample_kernels() {
  static constexpr Variant<Sample> kVariants[] = {
      cluster_variant<8>("cluster_8"),
      cluster_variant<4>("cluster_4"),
      cluster_variant<2>("cluster_2"),
      {"block", launch_sampler<1>},
  };
  return kVariants;
}

}  // namespace samebits
