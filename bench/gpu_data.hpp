// Making and reading benchmark data on the GPU, where it is too large to carry from the host for every case.
#pragma once

#include <cstdint>

#include "samebits/tensor.hpp"

namespace samebits::bench {

// Gaussian values, from a seed.
Tensor random_on_gpu(DType dtype, const Dims& shape, std::uint64_t seed, float mean, float deviation);

// A 64-bit hash of the bytes of a packed tensor.
std::uint64_t checksum(const TensorView& view);

// Queues a read of every byte, which pushes other data out of L2 and leaves no dirty lines behind.
void read_all(const TensorView& view, Stream stream);

}  // namespace samebits::bench
