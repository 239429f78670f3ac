// The kernels of the convolution alone.
#include "core/launch.cuh"
#include "ops/deltanet/kernels/channels.cuh"
#include "ops/deltanet/kernels/remember.cuh"
#include "ops/deltanet/op.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::deltanet {
namespace {

// A null row reads as zeros.
__device__ __forceinline__ RawVec8 load_vec(const void* row, DType dtype, int column) {
  return load_raw<true>(row, dtype, column, row == nullptr ? 0 : INT_MAX);
}

__global__ void __launch_bounds__(kRowGridThreads) convolve_rows(ConvCall call) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const Request request = call.requests.owner_of(row);
  if (call.accumulate && request.kind == Kind::padding) return;
  std::byte* out = call.out.row(row);
  for_each_item(static_cast<int>(call.out.columns / kVecSize), [&](int vec) {
    const int column = vec * kVecSize;
    const RawVec8 earlier = load_vec(call.accumulate ? out : nullptr, call.out.dtype, column);
    Vec8 result[1] = {filled_vec(filler(request.kind))};
    if (request.is_live()) {
      ConvWindow<1>(call.x, call.weight, request, request.position_of(row), call.dilation, column)
          .convolve(result);
    }
    if (call.accumulate) {
      const Vec8 addend = widen(earlier, call.out.dtype);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) result[0][i] += addend[i];
    }
    store_vec<true>(out, call.out.dtype, column, INT_MAX, result[0]);
  });
}

// A launch of its own, since a request's first rows read what its last rows overwrite.
__global__ void __launch_bounds__(kRowGridThreads) remember_rows(Requests requests, Inputs x, int pieces) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const Request request = requests.at(static_cast<int>(blockIdx.x));
  if (request.is_live()) for_each_item(pieces, [&](int piece) { remember<uint4>(x, request, piece); });
}

void launch_conv(const CausalConv& op, const Launch& launch) {
  const ConvCall call(op);
  launch_kernel<convolve_rows>(row_grid(call.out.rows, call.out.columns / kVecSize), launch.stream, call);
  if (call.requests.count == 0) return;
  const int pieces = pieces_of_row<uint4>(call.x);
  launch_kernel<remember_rows>(row_grid(call.requests.count, pieces), launch.stream, call.requests, call.x,
                               pieces);
}

}  // namespace

std::span<const Variant<CausalConv>> conv_kernels() {
  static constexpr Variant<CausalConv> kVariants[] = {{"octets", launch_conv}};
  return kVariants;
}

}  // namespace samebits::deltanet
