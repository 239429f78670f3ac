#pragma once

#include <cstdint>
#include <span>

#include "harness/session.hpp"

namespace samebits::contract {

// A copy of an i32 vector or matrix after change(row) on each row, for a fault that need not be captured.
template <class Change>
TensorView changed_on_host(const TensorView& view, Session& session, const Change& change) {
  const Tensor host(view.dtype, view.shape);
  session.copy(view, host);
  const std::int64_t width = view.shape[-1];
  for (std::int64_t first = 0; first < view.elements(); first += width)
    change(std::span(host.as<std::int32_t>() + first, width));
  const TensorView changed = session.scratch(view.dtype, view.shape);
  session.copy(host, changed);
  return changed;
}

}  // namespace samebits::contract
