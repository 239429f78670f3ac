#include "ops/attention/kernels/row_columns.cuh"
#include "ops/attention/window/op.hpp"

extern template void samebits::attention::launch_merge(const samebits::window::Call&, const RowPartials&,
                                                       Stream);

namespace samebits::window {
namespace {

using attention::Group;

template <bool HasFp8>
class Groups {
 public:
  __device__ Groups(const Call& call, const Call::List& list) : call_(call), list_(list) {}

  [[nodiscard]] __device__ __forceinline__ const std::byte* find(int kv_head, int place) const {
    return attention::or_hole(call_.find(list_, kv_head, place).key);
  }

  [[nodiscard]] __device__ __forceinline__ Group load(const std::byte* head, int place, int group) const {
    __builtin_assume(__isGlobal(head));
    if constexpr (!HasFp8) return reinterpret_cast<const Group*>(head)[group];
    // An FP8 head starts on a boundary of only eight bytes. Its scale takes the place of the second half.
    const auto* eights = reinterpret_cast<const uint2*>(head);
    const bool is_fp8 = call_.is_fp8_at(list_, place);
    const int low = (is_fp8 ? 2 : 4) * group;
    const int high = is_fp8 ? kSharedSize / 8 : low + 2;
    const uint2 parts[] = {eights[low], eights[low + 1], eights[high], eights[is_fp8 ? high : high + 1]};
    return {{parts[0].x, parts[0].y, parts[1].x, parts[1].y},
            {parts[2].x, parts[2].y, parts[3].x, parts[3].y}};
  }

  template <class Half>
  [[nodiscard]] __device__ __forceinline__ Group widen(const Group& stored, int place) const {
    return HasFp8 && call_.is_fp8_at(list_, place) ? attention::widen_fp8_group<Half>(stored) : stored;
  }

 private:
  const Call& call_;
  Call::List list_;
};

}  // namespace

void attend_by_columns(const WindowAttention& op, const Launch& launch) {
  using attention::row_columns::launch_columns;
  const Call call(op);
  (call.is_fp8 ? launch_columns<kSharedSize, Groups<true>, Call>
               : launch_columns<kSharedSize, Groups<false>, Call>)(call, launch);
}

std::size_t columns_workspace_bytes(const WindowAttention& op) {
  return attention::row_columns::workspace_bytes(Call(op));
}

}  // namespace samebits::window
