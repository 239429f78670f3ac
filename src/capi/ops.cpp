// Setting up, planning and running any op.
#include <fmt/core.h>

#include <limits>

#include "capi/convert.hpp"

namespace samebits::capi {
namespace {

[[noreturn]] void refuse_kind(const Place& function, samebits_kind kind, std::string_view wanted) {
  function.fail(SAMEBITS_ABI_MISMATCH,
                fmt::format("kind {} is no {} of samebits {}", kind, wanted, samebits_version()));
}

// `op` is checked already. Its header, and not the launch's, says which bits the caller wants.
Launch launch_of(const Place& function, const samebits_header& op, const samebits_launch* given) {
  const int numerics = static_cast<int>(op.numerics_version);
  if (given == nullptr) return {.numerics = numerics};
  const Place place{"launch", &function};
  const samebits_launch launch = load(place, given);
  if (launch.workspace_bytes > 0) require_pointer(place, "workspace", launch.workspace);
  return {.stream = static_cast<Stream>(launch.stream),
          .workspace = {static_cast<std::byte*>(launch.workspace), launch.workspace_bytes},
          .variant = launch.variant == nullptr ? "" : launch.variant,
          .max_sms = launch.max_sms,
          .numerics = numerics};
}

// A place for a plan, or none. It is checked before the op runs.
class PlanOutput {
 public:
  PlanOutput(const Place& function, samebits_plan* given) : given_(given) {
    if (given != nullptr) plan_ = load({"plan", &function}, given);
  }

  void fill(const Plan& plan) {
    if (given_ == nullptr) return;
    plan_.device = {static_cast<samebits_device_kind>(plan.device.kind), plan.device.index};
    plan_.variant = lasting_text(plan.variant);
    plan_.workspace_bytes = plan.workspace_bytes;
    store(plan_, given_);
  }

 private:
  samebits_plan* given_;
  samebits_plan plan_{};
};

template <class CStruct>
samebits_status run_op(const CStruct* given, const samebits_launch* launch, samebits_plan* ran) noexcept {
  return guarded([&] {
    const Place function{Facts<CStruct>::kName};
    const auto op = mirror_of(given);
    PlanOutput(function, ran).fill(run(op, launch_of(function, given->header, launch)));
  });
}

// Calls use(the C++ op). `op` has passed check_versions.
template <class Use>
void with_any_op(const Place& function, const samebits_header* op, const Use& use) {
  switch (op->kind) {
#define SAMEBITS_CASE(Op, name, KIND) \
  case SAMEBITS_KIND_##KIND:          \
    return use(mirror_of(reinterpret_cast<const samebits_##name##_args*>(op)));
    SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_CASE)
#undef SAMEBITS_CASE
    default:
      refuse_kind(function, op->kind, "op");
  }
}

void fill_defaults(const Place& function, samebits_header* header) {
  check_versions(function, header);
  const void* source = nullptr;
  for_each_c_struct([&]<class CStruct>() {
    if (header->kind != Facts<CStruct>::kKind) return;
    check_header(function, reinterpret_cast<const CStruct*>(header));
    source = &defaults<CStruct>();
  });
  if (source == nullptr) refuse_kind(function, header->kind, "struct");
  std::memcpy(header + 1, static_cast<const samebits_header*>(source) + 1, header->size - sizeof *header);
}

}  // namespace
}  // namespace samebits::capi

using namespace samebits::capi;

samebits_status samebits_init(samebits_header* header, samebits_kind kind, size_t size, uint32_t abi_version,
                              uint32_t numerics_version) {
  return guarded([&] {
    const Place function{"samebits_init"};
    require_pointer(function, "header", header);
    if (size < sizeof *header)
      function.refuse(fmt::format("a size of {} bytes has no room for a header", size));
    const std::size_t stated = std::min<std::size_t>(size, std::numeric_limits<uint32_t>::max());
    *header = {abi_version, numerics_version, kind, static_cast<uint32_t>(stated)};
    fill_defaults(function, header);
  });
}

samebits_status samebits_plan_op(const samebits_header* op, const samebits_launch* launch,
                                 samebits_plan* plan) {
  return guarded([&] {
    const Place function{"samebits_plan_op"};
    require_pointer(function, "plan", plan);
    PlanOutput output(function, plan);
    check_versions({"op", &function}, op);
    const samebits::Launch how = launch_of(function, *op, launch);
    with_any_op(function, op, [&](const auto& mirror) { output.fill(samebits::plan(mirror, how)); });
  });
}

samebits_status samebits_variants(const samebits_header* op, const char** names, size_t capacity,
                                  size_t* count) {
  return guarded([&] {
    const Place function{"samebits_variants"};
    require_pointer(function, "count", count);
    if (capacity > 0) require_pointer(function, "names", static_cast<const void*>(names));
    check_versions({"op", &function}, op);
    std::vector<std::string_view> found;
    with_any_op(function, op, [&](const auto& mirror) {
      found = samebits::variants(mirror, static_cast<int>(op->numerics_version));
    });
    *count = found.size();
    for (std::size_t i = 0; i < std::min(capacity, found.size()); ++i) names[i] = lasting_text(found[i]);
  });
}

#define SAMEBITS_DEFINE(Op, name, KIND)                                                            \
  samebits_status samebits_##name(const samebits_##name##_args* op, const samebits_launch* launch, \
                                  samebits_plan* ran) {                                            \
    return run_op(op, launch, ran);                                                                \
  }
SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_DEFINE)
