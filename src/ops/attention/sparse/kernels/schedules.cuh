// The two schedules of SparseAttention, over any launcher of its kernel: launch_job(job).
#pragma once

#include "core/workspace.hpp"
#include "ops/attention/sparse/kernels/list_kernel.cuh"
#include "ops/attention/sparse/op.hpp"

namespace samebits::sparse {

inline Job walking_job(const SparseAttention& op) {
  Job job{Queries(op.queries), Output(op.out, op.gate), {}, true};
  job.partials.segments = job.queries.segments();
  return job;
}

inline SegmentSums sums_in(WorkspaceCursor& workspace, const SparseAttention& op) {
  const auto take = [&](std::int64_t width) {
    const Dims shape{op.out.shape[0], op.out.shape[1], Queries(op.queries).segments(), width};
    return TensorView::packed(workspace.take<float>(shape.product()), DType::f32, shape, op.out.device);
  };
  return {take(2), take(op.out.shape[2])};
}

inline std::size_t split_workspace_bytes(const SparseAttention& op) {
  WorkspaceCursor counter;
  sums_in(counter, op);
  return counter.bytes();
}

template <class LaunchJob>
void launch_split(const SparseAttention& op, const Launch& launch, const LaunchJob& launch_job) {
  WorkspaceCursor workspace(launch.workspace.data());
  const SegmentSums sums = sums_in(workspace, op);
  launch_job(Job{Queries(op.queries), Output(op.out, op.gate), Partials(sums), false});
  launch_merge({sums, op.out, op.gate}, launch);
}

}  // namespace samebits::sparse
