// MiMo-V2.5 and V2.6-Flash: the same layers as MiMo-V2-Flash, mostly with a fused qkv_proj.
#include "models/architecture.hpp"
#include "models/shared/mimo.hpp"

namespace samebits::architectures {

Architecture mimo_v2() { return {.class_stem = "MiMoV2", .default_context = 131072, .read = mimo::read}; }

}  // namespace samebits::architectures
