// Every op's registration. A file in a family's folder defines `Spec NAME_spec()` for the op with that kName.
#pragma once

#include <string_view>
#include <vector>

#include "harness/spec.hpp"

namespace samebits::contract {

// Of the public ops, and then of the internal ones. An op whose order has changed is followed by its old
// self.
std::vector<Spec> all_specs();
// Throws InvalidArgument if there is no such op.
Spec spec_named(std::string_view op);

}  // namespace samebits::contract
