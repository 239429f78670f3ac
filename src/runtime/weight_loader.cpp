#include "runtime/weight_loader.hpp"

#include <utility>

#include "core/check.hpp"

namespace samebits {

Linear WeightLoader::linear(const std::vector<Module>& modules, std::int64_t inputs) const {
  Linear layer;
  std::vector<StoredMatrix> neighbours;
  const Format* their_format = nullptr;
  const auto place_neighbours = [&] {
    if (their_format == nullptr) return;
    formats_used.insert(their_format->name());
    for (Product& product : their_format->place(placer, neighbours))
      layer.products.push_back(std::move(product));
    neighbours.clear();
  };
  for (const Module& module : modules) {
    StoredMatrix stored = formats.read(checkpoint, {module.name, module.outputs, inputs, module.has_bias});
    const Format* format = module.as_stored ? stored.format : &formats.placed(stored);
    if (format != their_format) place_neighbours();
    their_format = format;
    neighbours.push_back(std::move(stored));
  }
  place_neighbours();
  if (layer.reads().quantized) layout.reserve_quantized(inputs);
  layout.work(modules.front().name, {static_cast<double>(layer.outputs() * inputs) /
                                     (layer.reads().quantized ? Work::kFp8Rate : Work::kSixteenBitRate)});
  return layer;
}

Linear WeightLoader::table(const std::string& module, std::int64_t rows, std::int64_t columns) const {
  const StoredMatrix stored = formats.dense().read(checkpoint, {module, rows, columns});
  return {formats.dense().place(placer, {&stored, 1})};
}

ExpertProducts WeightLoader::experts(const std::string& module, const ExpertSizes& sizes) const {
  const StoredExperts stored = formats.read_experts(checkpoint, module, sizes, 0, sizes.experts);
  const Format& format = formats.placed(stored.pieces.front()[0]);
  formats_used.insert(format.name());
  return format.place_experts(placer, stored);
}

TensorView WeightLoader::vector(const std::string& name, const Dims& shape, bool adds_one) const {
  const StoredTensor& stored = checkpoint.take(name, shape, kFloatTypes);
  const DType kept = formats.dense().vector_dtype(stored.dtype());
  const TensorView placed = placer.storage.packed(adds_one ? DType::f32 : kept, {shape.product()});
  placer.place_vector(name, stored, kept, placed, adds_one);
  return placed;
}

NgramLookup WeightLoader::ngram_table(const NgramTableSpec& spec) const {
  return open_ngram_table(checkpoint, placer.slots, spec);
}

void WeightLoader::ignore(const std::string& name) const {
  checkpoint.skip(name);
  placer.slots.add_unused(name);
}

}  // namespace samebits
