#pragma once

#include <cstddef>
#include <string_view>

#include "samebits/op.hpp"

namespace samebits {

// One GPU schedule of an op. A .cu file lists its variants; core/dispatch.hpp picks among them.
template <class Op>
struct Variant {
  std::string_view name;
  // Called with checked, non-empty arguments, with the op's device current, and with Launch::variant set to
  // `name`.
  void (*launch)(const Op&, const Launch&);
  bool (*supports)(const Op&) = nullptr;                // Null: every valid call.
  std::size_t (*workspace_bytes)(const Op&) = nullptr;  // Null: none.

  [[nodiscard]] bool takes(const Op& op) const { return supports == nullptr || supports(op); }
};

}  // namespace samebits
