#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "samebits/hardware.hpp"
#include "samebits/op.hpp"

namespace samebits {

// The kernel sets that a variant belongs to.
enum class Sets : std::uint8_t {
  both,
  hopper,    // It needs Hopper's instructions or shared memory.
  portable,  // It gives other bits than Hopper's variants, or would never be chosen there.
};

// One GPU schedule of an op. A .cu file lists its variants; core/dispatch.hpp picks among them.
template <class Op>
struct Variant {
  std::string_view name;
  // Called with checked, non-empty arguments, with the op's device current, and with Launch::variant set to
  // `name`.
  void (*launch)(const Op&, const Launch&);
  bool (*supports)(const Op&) = nullptr;                // Null: every valid call.
  std::size_t (*workspace_bytes)(const Op&) = nullptr;  // Null: none.
  Sets sets = Sets::both;
  int since = 1;  // The oldest numerics version that it computes.
  // What dispatch takes in its place in an older one. That must take the same calls, in no more workspace.
  std::string_view stand_in;

  [[nodiscard]] bool takes(const Op& op, KernelSet set) const {
    const Sets other = set == KernelSet::hopper ? Sets::portable : Sets::hopper;
    return sets != other && (supports == nullptr || supports(op));
  }
};

template <class Op>
constexpr Variant<Op> only_in(Sets sets, Variant<Op> variant) {
  variant.sets = sets;
  return variant;
}

}  // namespace samebits
