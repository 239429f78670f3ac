#include "core/float_environment.hpp"

namespace samebits {

IeeeDefaults::IeeeDefaults() {
  std::fegetenv(&saved_);
  std::fesetenv(FE_DFL_ENV);
}

IeeeDefaults::~IeeeDefaults() { std::fesetenv(&saved_); }

float nearest_float(double value) {
  const IeeeDefaults ieee;
  // Or the compiler could move the conversion out from between the changes of mode.
  const volatile double wide = value;
  const volatile auto narrow = static_cast<float>(wide);
  return narrow;
}

}  // namespace samebits
