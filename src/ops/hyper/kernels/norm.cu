// The one pass of a mix over the f32 streams: it adds the last sublayer's output, and writes their norms.
#include "core/carve_out.hpp"
#include "core/launch.cuh"
#include "ops/hyper/kernels/launches.hpp"
#include "ops/hyper/kernels/stream_norm.cuh"

namespace samebits::hyper {
namespace {

template <int Streams>
__global__ void __launch_bounds__(kMaxNormThreads, 2) update_and_normalize(Mix mix) {
  ptx::allow_next_kernel();
  const unsigned row = blockIdx.x / (kStreams / Streams);
  const int first = static_cast<int>(blockIdx.x % (kStreams / Streams));
  const DType half = mix.normed.dtype == DType::bf16 ? DType::bf16 : DType::f16;
  normalize_streams<Streams, true>(mix, row, first, [&](int stream, int column, const Vec8& normed) {
    store_vec<true>(mix.normed.row<std::uint16_t>(row) + stream * mix.width, half, column, mix.width, normed);
  });
}

}  // namespace

template <int Streams>
void launch_norm(const Mix& mix, const Launch& launch) {
  launch_kernel<update_and_normalize<Streams>>({.blocks = dim3(mix.rows * (kStreams / Streams)),
                                                .threads = dim3(norm_threads(mix)),
                                                .shared_bytes = Streams == 1 ? kSharedBytesBesideGemm : 0},
                                               launch.stream, mix);
}

template void launch_norm<1>(const Mix&, const Launch&);
template void launch_norm<kStreams>(const Mix&, const Launch&);

}  // namespace samebits::hyper
