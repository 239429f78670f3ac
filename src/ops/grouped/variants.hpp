// The GPU variants of an op that is built on the grouped product: one for each schedule.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "core/variant.hpp"
#include "ops/grouped/product.hpp"

namespace samebits::grouped {

template <class Op, void (*Run)(const Op&, const Schedule&, const Launch&)>
std::span<const Variant<Op>> variants_of(std::size_t (*workspace_bytes)(const Op&)) {
  static const auto all = [&] {
    const auto launch = [](const Op& op, const Launch& how) {
      Run(op, *std::ranges::find(kSchedules, how.variant, &Schedule::name), how);
    };
    std::array<Variant<Op>, kSchedules.size()> list;
    for (std::size_t i = 0; i < list.size(); ++i)
      list[i] = {kSchedules[i].name, launch, nullptr, workspace_bytes, kSchedules[i].sets};
    return list;
  }();
  return all;
}

}  // namespace samebits::grouped
