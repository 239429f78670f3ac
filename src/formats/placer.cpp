#include "formats/placer.hpp"

#include <algorithm>
#include <utility>

#include "core/float_environment.hpp"

namespace samebits {

void Placer::write(const std::vector<Write>& writes) const {
  for (const Write& one : writes) writer.write(one);
  if (after_write) after_write();
}

void Placer::place_vector(const std::string& name, const StoredTensor& stored, DType dtype,
                          const TensorView& target, bool adds_one) const {
  const auto write_from = [dtype, adds_one,
                           row = target.reshape({1, target.elements()})](const StoredTensor& source) {
    StoredTensor values(source.read_as(dtype));
    if (adds_one) {
      const IeeeDefaults ieee;
      Tensor factors = values.read_as(DType::f32);
      std::for_each_n(factors.as<float>(), row.elements(), [](float& factor) { factor += 1; });
      values = StoredTensor(std::move(factors));
    }
    return Write{.source = values.reshape(row.shape), .target = row};
  };
  writer.write(write_from(stored));
  slots.add(name, [write_from, shape = stored.shape()](Update& update, const std::string& given) {
    update.add(given, {write_from(update.take_floats(given, shape))});
  });
}

}  // namespace samebits
