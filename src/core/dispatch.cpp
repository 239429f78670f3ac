#include "core/dispatch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace samebits::detail {

void refuse_variant(std::string_view op, std::string_view variant, Device device,
                    const std::vector<std::string_view>& possible) {
  refuse("{}: variant '{}' cannot take this call on {}; these can: {}", op, variant, to_string(device),
         fmt::join(possible, ", "));
}

void check_launch(std::string_view op, const Plan& plan, const Launch& launch) {
  if (launch.max_sms < 0) refuse("{}: max_sms must not be negative, but is {}", op, launch.max_sms);
  if (plan.workspace_bytes == 0) return;
  if (launch.workspace.size() < plan.workspace_bytes) {
    refuse("{}: workspace has {} bytes, but variant {} needs {}", op, launch.workspace.size(), plan.variant,
           plan.workspace_bytes);
  }
  if (reinterpret_cast<std::uintptr_t>(launch.workspace.data()) % kAllocationAlignment != 0) {
    refuse("{}: workspace must be aligned to {} bytes", op, kAllocationAlignment);
  }
}

}  // namespace samebits::detail
