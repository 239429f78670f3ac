#include "numerics/tensor_core_isa.hpp"

#ifdef __x86_64__

SAMEBITS_BEGIN_TARGET("avx2")
#include "numerics/tensor_core_lanes.hpp"
SAMEBITS_END_TARGET

namespace samebits::tensor_core {

template <class T>
void run_avx2(const Chains<T>& job) {
  VectorChains<T, 8>::run(job);
}

template void run_avx2(const Chains<F16>&);
template void run_avx2(const Chains<Bf16>&);
template void run_avx2(const Chains<E4m3>&);

}  // namespace samebits::tensor_core

#endif
