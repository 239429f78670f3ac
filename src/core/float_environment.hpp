// The host program may have changed the rounding mode, or flush subnormals. Neither may reach a result.
#pragma once

#include <cfenv>

namespace samebits {

// Gives this thread IEEE's defaults for as long as it lives.
class IeeeDefaults {
 public:
  IeeeDefaults();
  IeeeDefaults(const IeeeDefaults&) = delete;
  IeeeDefaults& operator=(const IeeeDefaults&) = delete;
  ~IeeeDefaults();

 private:
  std::fenv_t saved_{};
};

float nearest_float(double value);

}  // namespace samebits
