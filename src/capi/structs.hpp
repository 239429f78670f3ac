// The structs of samebits.h that start with a header, and the C++ structs that they mirror.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/all_ops.hpp"
#include "samebits/samebits.h"

struct samebits_exl3_experts {  // NOLINT(readability-identifier-naming)
  samebits::Exl3ExpertViews views;
  std::optional<samebits::Exl3Experts> owner;
};

namespace samebits::capi {

// The arguments of Exl3Experts' constructor.
struct Exl3ExpertsConfig {
  std::vector<Exl3Expert> experts;
  Device device;
  int pieces = 1;
};

// Has kKind, kName, and Mirror: the C++ struct with the same fields, or void if there is none.
template <class CStruct>
struct Facts;

// The struct's size in the first release that had it. Specialise this when a struct first grows.
template <class CStruct>
inline constexpr std::size_t kFirstSize = sizeof(CStruct);
template <>
inline constexpr std::size_t kFirstSize<samebits_rope_config> = offsetof(samebits_rope_config, yarn);

#define SAMEBITS_FACTS(CStruct, MirrorType, name, KIND)          \
  template <>                                                    \
  struct Facts<CStruct> {                                        \
    using Mirror = MirrorType;                                   \
    static constexpr std::string_view kName = #name;             \
    static constexpr samebits_kind kKind = SAMEBITS_KIND_##KIND; \
  };
#define SAMEBITS_OP_FACTS(Op, name, KIND)                \
  SAMEBITS_FACTS(samebits_##name##_args, Op, name, KIND) \
  static_assert(Op::kName == #name, "run scripts/generate_ops.py");

SAMEBITS_FACTS(samebits_launch, void, launch, LAUNCH)
SAMEBITS_FACTS(samebits_plan, void, plan, PLAN)
SAMEBITS_FACTS(samebits_gpu_info, void, gpu_info, GPU_INFO)
SAMEBITS_FACTS(samebits_rope_config, RopeConfig, rope_config, ROPE_CONFIG)
SAMEBITS_FACTS(samebits_exl3_experts_config, Exl3ExpertsConfig, exl3_experts_config, EXL3_EXPERTS_CONFIG)
SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_OP_FACTS)
#undef SAMEBITS_OP_FACTS
#undef SAMEBITS_FACTS

// Calls visit.operator()<CStruct>() for each struct with a header.
template <class Visit>
constexpr void for_each_c_struct(Visit&& visit) {
  visit.template operator()<samebits_launch>();
  visit.template operator()<samebits_plan>();
  visit.template operator()<samebits_gpu_info>();
  visit.template operator()<samebits_rope_config>();
  visit.template operator()<samebits_exl3_experts_config>();
#define SAMEBITS_VISIT(Op, name, KIND) visit.template operator()<samebits_##name##_args>();
  SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_VISIT)
#undef SAMEBITS_VISIT
}

}  // namespace samebits::capi
