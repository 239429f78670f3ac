// The router's variants.
#include <type_traits>

#include "core/launch.cuh"
#include "ops/moe/router/kernels/general_kernel.cuh"
#include "ops/moe/router/kernels/softmax_kernel.cuh"
#include "ops/moe/router/op.hpp"

namespace samebits::router {
namespace {

Grid grid_of(const Call& call, int warps) {
  return {.blocks = dim3(ceil_div(call.rows, warps)), .threads = dim3(kWarpLanes, warps)};
}

// Calls body(count), with the experts that each lane must hold as a constant.
template <class Body>
void with_count(const Call& call, const Body& body) {
  if (call.experts <= 8 * kWarpLanes) return body(std::integral_constant<int, 8>{});
  if (call.experts <= 16 * kWarpLanes) return body(std::integral_constant<int, 16>{});
  body(std::integral_constant<int, Route::kMaxExperts / kWarpLanes>{});
}

template <int Warps>
void launch_softmax(const Route& op, const Launch& launch) {
  static_assert(Warps <= kMaxSoftmaxWarps);
  const Call call = call_of(op);
  with_float_type(op.logits.dtype, [&]<class Logit>(Logit) {
    with_count(call, [&]<int Count>(std::integral_constant<int, Count>) {
      launch_kernel<route_softmax<Count, Logit>>(grid_of(call, Warps), launch.stream, call);
    });
  });
}

template <bool Vector>
void launch_any(const Route& op, const Launch& launch) {
  const Call call = call_of(op);
  with_count(call, [&]<int Count>(std::integral_constant<int, Count>) {
    launch_kernel<route_any<Count>>(grid_of(call, kGeneralWarps), launch.stream, call, Vector);
  });
}

bool allows_vectors(const Route& op) { return whole_aligned_vecs(op.logits.shape[1], as_matrix(op.logits)); }

}  // namespace

bool is_plain_softmax(const Route& op) {
  return op.scoring == Scoring::softmax && op.renormalize && !op.bias && !op.hash &&
         op.top_groups == op.groups && allows_vectors(op);
}

std::span<const Variant<Route>> kernels() {
  static constexpr Variant<Route> kVariants[] = {
      {"softmax_4", launch_softmax<4>, is_plain_softmax},
      {"softmax_1", launch_softmax<1>, is_plain_softmax},
      {"softmax_16", launch_softmax<16>, is_plain_softmax},
      {"vector", launch_any<true>, allows_vectors},
      {"scalar", launch_any<false>},
  };
  return kVariants;
}

}  // namespace samebits::router
