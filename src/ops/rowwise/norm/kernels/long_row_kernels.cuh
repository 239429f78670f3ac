// The kernels that norm long rows, without and with the FP8 quantizer.
#pragma once

#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/norm/kernels/long_row.cuh"
#include "ops/rowwise/quantize/kernels/quantize.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::norm {

template <class Schedule>
__global__ void __launch_bounds__(kMaxThreads) normalize_long_row(NormOperands op) {
  __shared__ typename LongRow<Schedule>::Shared shared;
  ptx::allow_next_kernel();
  LongRow<Schedule> row(op, shared);
  ptx::wait_for_prior_kernels();

  const float inverse = row.inverse();
#pragma unroll
  for (int i = 0; i < Schedule::kVecs; ++i) row.store(i, row.result(i, inverse), op.out.dtype);
}

// Half a warp holds a group.
template <class Schedule>
__global__ void __launch_bounds__(kMaxThreads)
    normalize_and_quantize(NormOperands op, QuantizedRows quantized) {
  __shared__ typename LongRow<Schedule>::Shared shared;
  ptx::allow_next_kernel();
  LongRow<Schedule> row(op, shared);
  GroupLane<kGroupVecs, Schedule::kVector> lane;
  if (Schedule::kResidual) lane.place(quantized, row.row(), row.column(0));
  ptx::wait_for_prior_kernels();

  const float inverse = row.inverse();
#pragma unroll
  for (int i = 0; i < Schedule::kVecs; ++i) {
    if (!Schedule::kResidual) lane.place(quantized, row.row(), row.column(i));
    const Vec8 result = row.result(i, inverse);
    const auto finish = [&](DType dtype) {
      if (op.out.data != nullptr) row.store(i, result, dtype);
      const RawVec8 raw[] = {narrowed(result, dtype)};
      lane.quantize(raw, dtype);
    };
    // One test of the type, and not one in each step.
    __builtin_expect(op.out.dtype == DType::bf16, 1) ? finish(DType::bf16) : finish(DType::f16);
  }
}

template <class Schedule>
void launch_plain(const NormOperands& op, int block_columns, Stream stream) {
  launch_kernel<normalize_long_row<Schedule>>(grid_of<Schedule>(op, block_columns), stream, op);
}

template <class Schedule>
void launch_quantizing(const NormOperands& op, const QuantizedRows& quantized, int block_columns,
                       Stream stream) {
  launch_kernel<normalize_and_quantize<Schedule>>(grid_of<Schedule>(op, block_columns), stream, op,
                                                  quantized);
}

extern template void launch_plain<ResidualCluster>(const NormOperands&, int, Stream);
extern template void launch_quantizing<ResidualCluster>(const NormOperands&, const QuantizedRows&, int,
                                                        Stream);

}  // namespace samebits::norm
