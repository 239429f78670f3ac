#include "numerics/tensor_core_isa.hpp"

#ifdef __x86_64__

SAMEBITS_BEGIN_TARGET("avx512f,avx512bw,avx512dq")
#include "numerics/tensor_core_lanes.hpp"
SAMEBITS_END_TARGET

namespace samebits::tensor_core {

template <class T>
void run_avx512(const Chains<T>& job) {
  VectorChains<T, 16>::run(job);
}

template void run_avx512(const Chains<F16>&);
template void run_avx512(const Chains<Bf16>&);
template void run_avx512(const Chains<E4m3>&);

}  // namespace samebits::tensor_core

#endif
