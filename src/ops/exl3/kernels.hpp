#pragma once

#include <span>

#include "core/variant.hpp"
#include "ops/exl3/route.hpp"
#include "samebits/exl3.hpp"

namespace samebits::exl3 {

std::span<const Variant<Exl3Decode>> decode_variants();
std::span<const Variant<Exl3Linear>> linear_variants();
std::span<const Variant<Exl3Linears>> linears_variants();

// A linear variant in terms of a Problem, which lets a measurement run it with other segments.
struct Schedule {
  std::string_view name;
  Route route;
  void (*product)(Jobs, const Launch&);
  bool (*takes)(const Problem&);
  Sets sets = Sets::hopper;
};

std::span<const Schedule> linear_schedules();

}  // namespace samebits::exl3
