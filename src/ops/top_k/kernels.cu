// The variants of top-k.
#include "core/launch.cuh"
#include "ops/top_k/kernels.hpp"
#include "ops/top_k/plain_kernel.cuh"

namespace samebits::top_k {
namespace {

void launch_plain(const TopK& op, const Launch& launch) {
  launch_kernel<choose_plainly>({.blocks = dim3(op.scores.shape[0]), .threads = dim3(kPlainThreads)},
                                launch.stream, call_of(op));
}

}  // namespace

std::span<const Variant<TopK>> kernels() {
  static constexpr Variant<TopK> kVariants[] = {{"plain", launch_plain}};
  return kVariants;
}

}  // namespace samebits::top_k
