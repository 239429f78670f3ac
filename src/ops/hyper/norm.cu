// The one pass of a mix over the f32 streams: it adds the last sublayer's output, and writes their norms.
#include "core/carve_out.hpp"
#include "core/launch.cuh"
#include "ops/hyper/launches.hpp"
#include "ops/norm/sums.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::hyper {
namespace {

constexpr int kMaxWarps = HyperMix::kMaxWidth / kOctet / kWarpLanes;

// A thread holds the same octet of each of its block's streams.
template <int Streams>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes, 2) update_and_normalize(Mix mix) {
  __shared__ float warp_sums[Streams][kMaxWarps];
  ptx::allow_next_kernel();
  const Update& update = mix.update;
  const unsigned row = blockIdx.x / (kStreams / Streams);
  const int first = static_cast<int>(blockIdx.x % (kStreams / Streams));
  const int column = static_cast<int>(threadIdx.x) * kOctet;
  const bool has_y = update.y.data != nullptr;
  const auto load_weight = [&](int stream) {
    return load_raw<true>(mix.norm_weight.row(stream), mix.norm_weight.dtype, column, mix.width);
  };
  // Four streams leave no registers to hold their weights, but then many rows share them in the cache.
  constexpr bool kHoldsWeight = Streams == 1;
  RawOctet held{};
  if (kHoldsWeight && mix.constant_weights) held = load_weight(first);
  ptx::wait_for_prior_kernels();
  if (kHoldsWeight && !mix.constant_weights) held = load_weight(first);

  Octet x[Streams];
  float injection[Streams];
#pragma unroll
  for (int i = 0; i < Streams; ++i) {
    x[i] = widen(load_raw<true>(update.stream(row, first + i), DType::f32, column, mix.width), DType::f32);
    injection[i] = has_y ? update.injection.row<float>(row)[first + i] : 0;
  }
  if (has_y && column < mix.width) {
    const Octet y =
        widen(load_raw<true>(update.y.row(row), update.y.dtype, column, mix.width), update.y.dtype);
#pragma unroll
    for (int i = 0; i < Streams; ++i) {
#pragma unroll
      for (int j = 0; j < kOctet; ++j) x[i][j] = injected(x[i][j], injection[i], y[j]);
      store_octet<true>(update.stream(row, first + i), DType::f32, column, mix.width, x[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < Streams; ++i) {
    const float sum = tree_over_lanes(chain_of_squares(x[i]));
    if (threadIdx.x % kWarpLanes == 0) warp_sums[i][threadIdx.x / kWarpLanes] = sum;
  }
  __syncthreads();
  const unsigned warp = threadIdx.x % kMaxWarps;
#pragma unroll
  for (int i = 0; i < Streams; ++i) {
    const RawOctet weight = kHoldsWeight ? held : load_weight(i);
    const float total = tree_over_lanes(warp < blockDim.x / kWarpLanes ? warp_sums[i][warp] : 0, kMaxWarps);
    const float inverse = inverse_rms(total, mix.width, mix.epsilon);
    store_octet<true>(mix.normed.row<std::uint16_t>(row) + (first + i) * mix.width,
                      mix.normed.dtype == DType::bf16 ? DType::bf16 : DType::f16, column, mix.width,
                      normalized(x[i], inverse, widen(weight, mix.norm_weight.dtype)));
  }
}

}  // namespace

template <int Streams>
void launch_norm(const Mix& mix, const Launch& launch) {
  launch_kernel<update_and_normalize<Streams>>({.blocks = dim3(mix.rows * (kStreams / Streams)),
                                                .threads = dim3(round_up(mix.width / kOctet, kWarpLanes)),
                                                .shared_bytes = Streams == 1 ? kSharedBytesBesideGemm : 0},
                                               launch.stream, mix);
}

template void launch_norm<1>(const Mix&, const Launch&);
template void launch_norm<kStreams>(const Mix&, const Launch&);

}  // namespace samebits::hyper
