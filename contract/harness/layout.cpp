#include "harness/layout.hpp"

#include <algorithm>

#include "core/refuse.hpp"
#include "harness/session.hpp"

namespace samebits::contract {

Layout::Layout(const Case& shape) : case_(shape) {
  for (const Operand& operand : shape.operands) {
    if (operand.gap > 0 && operand.batch_axis > 1) {
      refuse("operand {} cannot have gaps, since its batch axis is past 1", operand.name);
    }
    TensorView view = TensorView::packed(nullptr, operand.dtype, operand.shape);
    view.strides[0] += operand.gap;
    const auto bytes = static_cast<std::int64_t>(operand.offset * size_of(view.dtype) + view.span_bytes());
    starts_.push_back(starts_.back() + round_up(bytes, kAllocationAlignment) + 2 * kGuardBytes);
    views_.push_back(view);
  }
}

bool Layout::is_far() const {
  return std::ranges::any_of(
      views_, [](const TensorView& view) { return view.span_bytes() / size_of(view.dtype) > 1ULL << 31; });
}

Views Layout::views_at(std::byte* base, Device device) const {
  Views views;
  for (std::size_t i = 0; i < views_.size(); ++i) {
    TensorView view = views_[i];
    view.data = base + starts_[i] + kGuardBytes + case_.operands[i].offset * size_of(view.dtype);
    view.device = device;
    views.entries.emplace_back(case_.operands[i].name, view);
  }
  return views;
}

}  // namespace samebits::contract
