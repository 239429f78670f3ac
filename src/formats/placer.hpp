#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/storage.hpp"
#include "formats/slots.hpp"
#include "formats/writer.hpp"

namespace samebits {

// What brings weights to a model's device: room for them, a writer, and the slots for their updates.
struct Placer {
  Storage& storage;
  Writer& writer;
  Slots& slots;
  std::function<void()> after_write;  // It may throw, to abandon the loading.

  void write(const std::vector<Write>& writes) const;
  // Fills the vector `target` from the small tensor `name`, which is rounded to `dtype` first. An update does
  // the same. With `adds_one`, the target is f32 and gets one more than the tensor holds.
  void place_vector(const std::string& name, const StoredTensor& stored, DType dtype,
                    const TensorView& target, bool adds_one = false) const;
};

}  // namespace samebits
