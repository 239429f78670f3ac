// MoeCombine on a GPU: the layers' own sum, after a launch that says where each route lies.
#include "core/launch.cuh"
#include "ops/moe/combine/op.hpp"
#include "ops/moe/kernels/packing.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::moe {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    place_given_rows(const __grid_constant__ Call call, RoutePlace* places) {
  const int route = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
  if (route >= call.routes()) return;
  const int row = call.expert_of(route);
  places[route] = {row, max(row, 0), 0};
}

void launch_sum(const MoeCombine& op, const Launch& launch) {
  call_of(op).for_each_part([&](const Call& part) {
    const Packing packing{.places = WorkspaceCursor(launch.workspace.data()).take<RoutePlace>(part.routes())};
    launch_kernel<place_given_rows>({static_cast<unsigned>(ceil_div(part.routes(), kThreads)), kThreads},
                                    launch.stream, part, packing.places);
    launch_combine(part, packing, as_matrix(op.routes), launch.stream);
  });
}

std::size_t workspace_bytes(const MoeCombine& op) {
  WorkspaceCursor workspace;
  workspace.take<RoutePlace>(call_of(op).routes());
  return workspace.bytes();
}

constexpr Variant<MoeCombine> kVariants[] = {{"teams", launch_sum, nullptr, workspace_bytes}};

}  // namespace

std::span<const Variant<MoeCombine>> combine_kernels() { return kVariants; }

}  // namespace samebits::moe
