// What the instruction sets' files share. It includes all that tensor_core_lanes.hpp needs, so that no inline
// function that other files also use is compiled for a set that the processor may lack.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/portable.hpp"
#include "numerics/tensor_core.hpp"

#define SAMEBITS_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define SAMEBITS_BEGIN_TARGET(features) \
  SAMEBITS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SAMEBITS_END_TARGET SAMEBITS_PRAGMA(clang attribute pop)
#else
#define SAMEBITS_BEGIN_TARGET(features) \
  SAMEBITS_PRAGMA(GCC push_options) SAMEBITS_PRAGMA(GCC target(features))
#define SAMEBITS_END_TARGET SAMEBITS_PRAGMA(GCC pop_options)
#endif

namespace samebits::tensor_core {

template <class Element, int Bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = Element;
};
template <class Element, int Bytes>
using Vector = typename VectorOf<Element, Bytes>::Type;

// The arguments of chains().
template <class T>
struct Chains {
  Rows<T> a;
  Rows<T> b;
  std::int64_t k;
  float* sums;
  std::int64_t sums_stride;
};

// chain(), out of line.
template <class T>
float scalar_chain(float c, const T* a, const T* b, int k);

template <class T>
void run_portable(const Chains<T>& job);
template <class T>
void run_avx2(const Chains<T>& job);
template <class T>
void run_avx512(const Chains<T>& job);

}  // namespace samebits::tensor_core
