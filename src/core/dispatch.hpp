// plan(), run() and variants() for any op. An op's source file specialises OpTraits and ends with
// SAMEBITS_DEFINE_OP(Op). The traits are static functions:
//
//   Device check(const Op&)                   refuses bad arguments, and says where the tensors live
//   bool is_empty(const Op&)                  there is nothing to write
//   void twin(const Op&)                      the CPU backend; if its order has changed, it takes the version
//   too std::span<const Variant<Op>> kernels()    the GPU variants; only linked in a CUDA build TuningKey
//   key(const Op&)                  optional; what to look up in the table of swept winners std::string_view
//   choose(const Op&)        optional; for calls that the table does not cover
//
// If choose() names no variant that can take the call in the GPU's kernel set, the call takes the nearest
// swept shape's variant, or else the first that can take it.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/float_environment.hpp"
#include "core/gpu.hpp"
#include "core/has_cuda.hpp"
#include "core/numerics_version.hpp"
#include "core/portable.hpp"
#include "core/refuse.hpp"
#include "core/tuning_table.hpp"
#include "core/variant.hpp"
#include "samebits/op.hpp"

namespace samebits {

template <class Op>
struct OpTraits;

inline constexpr std::string_view kTwinVariant = "twin";

namespace detail {

[[noreturn]] void refuse_variant(std::string_view op, std::string_view variant, Device device,
                                 const std::vector<std::string_view>& possible);
void check_launch(std::string_view op, const Plan& plan, const Launch& launch);

template <class Op>
std::span<const Variant<Op>> kernels_of() {
  if constexpr (kHasCuda) return OpTraits<Op>::kernels();
  return {};
}

// Empty leaves it to the order of the kernels.
template <class Op>
std::string_view default_variant(const Op& op, KernelSet set) {
  const auto usable = [&](std::string_view name) {
    return std::ranges::any_of(kernels_of<Op>(), [&](const Variant<Op>& kernel) {
      return kernel.name == name && kernel.takes(op, set);
    });
  };
  const std::optional<TuningKey> key = tuning_key(op);
  if (key) {
    if (const std::string_view swept = active_tuning_table(set).find(*key, usable); !swept.empty())
      return swept;
  }
  if constexpr (requires { OpTraits<Op>::choose(op); }) {
    if (const std::string_view chosen = OpTraits<Op>::choose(op); usable(chosen)) return chosen;
  }
  return key ? active_tuning_table(set).find_nearest(*key, usable) : std::string_view{};
}

// Null stands for the twin.
template <class Op>
const Variant<Op>* select(const Op& op, Device device, const Launch& launch) {
  std::string_view name = launch.variant;
  if (!device.is_cuda()) {
    if (name.empty() || name == kTwinVariant) return nullptr;
    refuse_variant(Op::kName, name, device, {kTwinVariant});
  }
  const KernelSet set = kernel_set(device);
  if constexpr (kHasCuda) {
    if (name.empty()) name = default_variant(op, set);
  }
  for (const Variant<Op>& kernel : kernels_of<Op>()) {
    if ((!name.empty() && kernel.name != name) || !kernel.takes(op, set)) continue;
    if (kernel.since <= launch.numerics) return &kernel;
    if (launch.variant.empty())
      return select(op, device, {.variant = kernel.stand_in, .numerics = launch.numerics});
  }
  refuse_variant(Op::kName, name, device, variants(op, launch.numerics));
}

template <class Op>
Plan describe(const Op& op, Device device, const Variant<Op>* kernel) {
  if (kernel == nullptr) return {device, kTwinVariant, 0};
  const bool needs_workspace = kernel->workspace_bytes != nullptr && !OpTraits<Op>::is_empty(op);
  return {device, kernel->name, needs_workspace ? kernel->workspace_bytes(op) : 0};
}

}  // namespace detail

template <class Op>
std::vector<std::string_view> variants(const Op& op, int numerics) {
  check_numerics_version(numerics);
  const Device device = OpTraits<Op>::check(op);
  if (!device.is_cuda()) return {kTwinVariant};
  std::vector<std::string_view> names;
  const KernelSet set = kernel_set(device);
  for (const Variant<Op>& kernel : detail::kernels_of<Op>()) {
    if (kernel.since <= numerics && kernel.takes(op, set)) names.push_back(kernel.name);
  }
  return names;
}

template <class Op>
std::optional<TuningKey> tuning_key([[maybe_unused]] const Op& op) {
  if constexpr (requires { OpTraits<Op>::key(op); }) return OpTraits<Op>::key(op);
  return std::nullopt;
}

template <class Op>
Plan plan(const Op& op, const Launch& launch) {
  check_numerics_version(launch.numerics);
  const Device device = OpTraits<Op>::check(op);
  return detail::describe(op, device, detail::select(op, device, launch));
}

template <class Op>
Plan run(const Op& op, const Launch& launch) {
  check_numerics_version(launch.numerics);
  const IeeeDefaults ieee;  // The host works out scales for kernels too.
  const Device device = OpTraits<Op>::check(op);
  const Variant<Op>* kernel = detail::select(op, device, launch);
  const Plan chosen = detail::describe(op, device, kernel);
  detail::check_launch(Op::kName, chosen, launch);
  if (OpTraits<Op>::is_empty(op)) return chosen;
  if (kernel == nullptr) {
    if constexpr (requires { OpTraits<Op>::twin(op, launch.numerics); }) {
      OpTraits<Op>::twin(op, launch.numerics);
    } else {
      OpTraits<Op>::twin(op);
    }
  } else {
    const CurrentDevice current(device);
    Launch named = launch;
    named.variant = kernel->name;
    kernel->launch(op, named);
  }
  return chosen;
}

}  // namespace samebits

#define SAMEBITS_DEFINE_OP(Op)                             \
  template Plan plan(const Op&, const Launch&);            \
  template Plan run(const Op&, const Launch&);             \
  template std::optional<TuningKey> tuning_key(const Op&); \
  template std::vector<std::string_view> variants(const Op&, int)
