#include "ops/attention/kernels/row_columns.cuh"
#include "ops/attention/window/op.hpp"

extern template void samebits::attention::launch_merge(const samebits::window::Call&, const RowPartials&,
                                                       Stream);

namespace samebits::window {
namespace {

using attention::Group;

class Groups {
 public:
  __device__ Groups(const Call& call, const Call::List& list) : call_(call), list_(list) {}

  [[nodiscard]] __device__ __forceinline__ const std::byte* find(int kv_head, int place) const {
    return call_.find(list_, kv_head, place).key;
  }

  [[nodiscard]] __device__ __forceinline__ Group load(const std::byte* head, int place, int group) const {
    if (head == nullptr) return {};
    __builtin_assume(__isGlobal(head));
    if (!call_.is_fp8_at(list_, place)) return reinterpret_cast<const Group*>(head)[group];
    // Such a head starts on a boundary of only eight bytes.
    const uint2* codes = reinterpret_cast<const uint2*>(head) + 2 * group;
    return {{codes[0].x, codes[0].y, codes[1].x, codes[1].y},
            {*reinterpret_cast<const std::uint32_t*>(head + kSharedSize)}};
  }

  template <class Half>
  [[nodiscard]] __device__ __forceinline__ Group widen(const Group& stored, int place) const {
    return call_.is_fp8_at(list_, place) ? attention::widen_fp8_group<Half>(stored) : stored;
  }

 private:
  const Call& call_;
  Call::List list_;
};

}  // namespace

void attend_by_columns(const WindowAttention& op, const Launch& launch) {
  attention::row_columns::launch<kSharedSize, Groups>(Call(op), launch);
}

std::size_t columns_workspace_bytes(const WindowAttention& op) {
  return attention::row_columns::workspace_bytes(Call(op));
}

}  // namespace samebits::window
