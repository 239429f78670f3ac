#include "parameters.hpp"

#include <fmt/core.h>
#include <nanobind/stl/string.h>

namespace samebits {

void Parameters::append(const Place& place, std::string_view type) {
  if (place.is_list && type == "SymInt") type = "int";  // A list holds constants, not sizes.
  list_.append(
      nb::make_tuple(fmt::format("{}{}{}", place.parent, place.parent.empty() ? "" : ".", place.name),
                     fmt::format("{}{}{}", type, place.is_optional ? "?" : "", place.is_list ? "[]" : "")));
}

}  // namespace samebits
