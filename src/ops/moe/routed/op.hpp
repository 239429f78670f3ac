// The router and its experts as one op.
#pragma once

#include <span>
#include <string_view>
#include <variant>

#include "core/variant.hpp"
#include "samebits/moe.hpp"
#include "samebits/router.hpp"

namespace samebits {

using AnyMoe = std::variant<Fp8Moe, DenseMoe, Exl3Moe>;

// `route`, and then `experts`. They share launches only if the experts read the routes where they are
// written.
struct RoutedExperts {
  static constexpr std::string_view kName = "routed_experts";

  Route route;
  AnyMoe experts;
};

std::span<const Variant<RoutedExperts>> routed_experts_kernels();
std::string_view choose_routed_experts(const RoutedExperts& op);

}  // namespace samebits
