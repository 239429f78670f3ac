#include "bench/gpu/data.hpp"
#include "core/cuda_check.hpp"
#include "numerics/formats.hpp"

namespace samebits::bench {
namespace {

constexpr int kBlocks = 1024;
constexpr int kThreads = 256;

// The SplitMix64 finaliser.
__device__ std::uint64_t mix(std::uint64_t value) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

__device__ std::int64_t first_index() { return blockIdx.x * kThreads + threadIdx.x; }

__global__ void fill_random(void* data, DType dtype, std::int64_t count, std::uint64_t seed, float mean,
                            float deviation) {
  for (std::int64_t i = first_index(); i < count; i += kBlocks * kThreads) {
    const std::uint64_t bits = mix(mix(seed + 1) + i);
    const float radius = sqrtf(-2.0F * __logf(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
    const float value = mean + deviation * radius * cospif(static_cast<float>(bits & 0xFFFFFF) * 0x1p-23F);
    if (dtype == DType::e4m3) {
      static_cast<E4m3*>(data)[i] = narrow<E4m3>(value);
    } else if (dtype == DType::i16) {
      static_cast<std::uint16_t*>(data)[i] = static_cast<std::uint16_t>(bits);
    } else {
      store_float(data, dtype, i, value);
    }
  }
}

template <class Word>
__global__ void add_hashes(const Word* words, std::int64_t count, std::uint64_t* sum) {
  std::uint64_t total = 0;
#pragma unroll 4
  for (std::int64_t i = first_index(); i < count; i += kBlocks * kThreads)
    total += mix(mix(i + 1) ^ words[i]);
  for (int distance = 16; distance > 0; distance /= 2) total += __shfl_xor_sync(0xFFFFFFFF, total, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(reinterpret_cast<unsigned long long*>(sum), total);
}

}  // namespace

Tensor random_on_gpu(DType dtype, const Dims& shape, std::uint64_t seed, float mean, float deviation) {
  Tensor tensor(dtype, shape, Device::cuda());
  fill_random<<<kBlocks, kThreads>>>(tensor.view().data, dtype, shape.product(), seed, mean, deviation);
  cuda_check(cudaGetLastError(), "making random data");
  synchronize(Device::cuda());
  return tensor;
}

void add_checksum(const TensorView& view, std::uint64_t* sum, Stream stream) {
  const auto bytes = static_cast<std::int64_t>(view.span_bytes());
  if ((bytes | reinterpret_cast<std::intptr_t>(view.data)) % 8 == 0) {
    add_hashes<<<kBlocks, kThreads, 0, stream>>>(view.as<std::uint64_t>(), bytes / 8, sum);
  } else {
    add_hashes<<<kBlocks, kThreads, 0, stream>>>(view.as<std::uint8_t>(), bytes, sum);
  }
  cuda_check(cudaGetLastError(), "reading a tensor");
}

}  // namespace samebits::bench
