// Four lanes: SSE2 on any x86-64, NEON on aarch64.
#include "numerics/tensor_core_lanes.hpp"

namespace samebits::tensor_core {

template <class T>
void run_portable(const Chains<T>& job) {
  VectorChains<T, 4>::run(job);
}

template void run_portable(const Chains<F16>&);
template void run_portable(const Chains<Bf16>&);
template void run_portable(const Chains<E4m3>&);

}  // namespace samebits::tensor_core
