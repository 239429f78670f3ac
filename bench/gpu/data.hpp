// Making and reading benchmark data on the GPU, where it is too large to carry from the host for every case.
#pragma once

#include <cstdint>

#include "samebits/tensor.hpp"

namespace samebits::bench {

// Gaussian values from a seed, or for i16 uniformly random bits.
Tensor random_on_gpu(DType dtype, const Dims& shape, std::uint64_t seed, float mean, float deviation);

// Queues the addition of a 64-bit hash of the bytes of a packed tensor to `sum`, which is on the GPU.
void add_checksum(const TensorView& view, std::uint64_t* sum, Stream stream);

}  // namespace samebits::bench
