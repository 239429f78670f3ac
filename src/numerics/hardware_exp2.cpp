#include "numerics/hardware_exp2.hpp"

#include <algorithm>

namespace samebits::exp2_model {

constexpr std::array<Span, kSteps> kSpans = [] {
  // No fraction reaches the last two.
  constexpr std::array<int, kSteps + 2> kFirstFractions{
#include "numerics/hardware_exp2_steps.inc"
      1 << kFractionBits, 1 << kFractionBits};
  std::array<Span, kSteps> spans{};
  for (int span = 0, step = 0; span < kSteps; ++span) {
    const int start = span << kSpanBits;
    while (kFirstFractions.at(step + 1) <= start) step += 2;
    const int first = std::max(kFirstFractions.at(step), start);
    spans.at(span) = Span::of(step, first - start, kFirstFractions.at(step + 1) - first);
  }
  return spans;
}();

}  // namespace samebits::exp2_model
