#include "core/overlap_checker.hpp"

namespace samebits {

Argument OverlapChecker::read(std::string_view name, const TensorView& view) {
  read_.push_back({name, &view});
  return tensor(name, view);
}

Argument OverlapChecker::written(std::string_view name, const TensorView& view) {
  written_.push_back({name, &view});
  return tensor(name, view);
}

Device OverlapChecker::finish() {
  for (const NamedView& output : written_) {
    const Argument argument = tensor(output.name, *output.view);
    for (const NamedView& input : read_) argument.apart_from(input.name, *input.view);
    for (const NamedView& other : written_) {
      if (&other != &output) argument.apart_from(other.name, *other.view);
    }
  }
  return device();
}

}  // namespace samebits
