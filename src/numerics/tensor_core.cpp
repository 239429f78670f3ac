#include "numerics/tensor_core.hpp"

#include <vector>

#include "numerics/tensor_core_isa.hpp"

namespace samebits::tensor_core {
namespace {

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets{InstructionSet::portable};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) sets.push_back(InstructionSet::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    sets.push_back(InstructionSet::avx512);
  }
#endif
  return sets;
}

}  // namespace

std::string_view to_string(InstructionSet set) {
  if (set == InstructionSet::avx512) return "avx512";
  return set == InstructionSet::avx2 ? "avx2" : "portable";
}

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = detect_instruction_sets();
  return sets;
}

template <class T>
float scalar_chain(float c, const T* a, const T* b, int k) {
  // A NaN stays one, and a row that has one comes here for every later slice.
  return is_nan(c) ? narrow<float>(c) : chain(c, a, b, k);
}

template <class T>
void chains(Rows<T> a, Rows<T> b, std::int64_t k, float* sums, std::int64_t sums_stride,
            [[maybe_unused]] InstructionSet set) {
  const Chains<T> job{.a = a, .b = b, .k = k, .sums = sums, .sums_stride = sums_stride};
#ifdef __x86_64__
  if (set == InstructionSet::avx512) return run_avx512(job);
  if (set == InstructionSet::avx2) return run_avx2(job);
#endif
  run_portable(job);
}

template float scalar_chain(float, const F16*, const F16*, int);
template float scalar_chain(float, const Bf16*, const Bf16*, int);
template float scalar_chain(float, const E4m3*, const E4m3*, int);
template void chains(Rows<F16>, Rows<F16>, std::int64_t, float*, std::int64_t, InstructionSet);
template void chains(Rows<Bf16>, Rows<Bf16>, std::int64_t, float*, std::int64_t, InstructionSet);
template void chains(Rows<E4m3>, Rows<E4m3>, std::int64_t, float*, std::int64_t, InstructionSet);

}  // namespace samebits::tensor_core
