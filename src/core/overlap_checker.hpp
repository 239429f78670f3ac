#pragma once

#include <string_view>
#include <vector>

#include "core/check.hpp"

namespace samebits {

// Checks the tensors of a call, and that none overlaps one that is written. The views must outlive it.
class OverlapChecker : public Checker {
 public:
  using Checker::Checker;

  Argument read(std::string_view name, const TensorView& view);
  Argument written(std::string_view name, const TensorView& view);

  // Checks for overlaps, and says where the tensors live.
  Device finish();

 private:
  struct NamedView {
    std::string_view name;
    const TensorView* view;
  };

  std::vector<NamedView> read_;
  std::vector<NamedView> written_;
};

}  // namespace samebits
