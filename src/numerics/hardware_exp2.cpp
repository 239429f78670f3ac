#include "numerics/hardware_exp2.hpp"

namespace samebits::exp2_model {

constexpr std::array<std::int32_t, kSteps + 2> kFirstFractions{
#include "numerics/hardware_exp2_steps.inc"
    1 << kFractionBits, 1 << kFractionBits};

constexpr std::array<std::int32_t, kSteps> kFirstSteps = [] {
  std::array<std::int32_t, kSteps> first{};
  for (int span = 0, step = 0; span < kSteps; ++span) {
    while (kFirstFractions.at(step + 1) <= span << (kFractionBits - kStepBits)) ++step;
    first.at(span) = step;
  }
  return first;
}();

}  // namespace samebits::exp2_model
