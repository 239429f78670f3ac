#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/router.hpp"

namespace samebits::router {

void run_twin(const Route& op);
std::span<const Variant<Route>> kernels();

}  // namespace samebits::router
