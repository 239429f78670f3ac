// MiMo-V2-Flash.
#include "models/architecture.hpp"
#include "models/shared/mimo.hpp"

namespace samebits::architectures {

Architecture mimo_v2_flash() {
  return {.class_stem = "MiMoV2Flash", .default_context = 131072, .read = mimo::read};
}

}  // namespace samebits::architectures
