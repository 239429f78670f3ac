#include "runtime/weight_loader.hpp"

#include <utility>

#include "core/check.hpp"

namespace samebits {

Linear WeightLoader::linear(const std::vector<Module>& modules, std::int64_t inputs) const {
  const std::size_t bytes_before = placer.storage.bytes();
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
  const double rate = layer.reads().quantized ? Work::kFp8Rate : Work::kSixteenBitRate;
  layout.work(modules.front().name, {.per_row = static_cast<double>(layer.outputs() * inputs) / rate,
                                     .per_pass = Work::reading(placer.storage.bytes() - bytes_before)});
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

TensorView WeightLoader::f32_vector(const std::string& name, std::int64_t size) const {
  const TensorView placed = placer.storage.packed(DType::f32, {size});
  placer.place_vector(name, checkpoint.take(name, {size}, kFloatTypes), DType::f32, placed);
  return placed;
}

std::vector<TensorView> WeightLoader::rearranged(const MatrixSpec& spec, const Cut& cut) const {
  const auto writes = [](std::vector<Tensor> parts, const std::vector<TensorView>& targets) {
    std::vector<Write> all;
    all.reserve(parts.size());
    for (Tensor& part : parts)
      all.push_back(
          {.source = StoredTensor(std::move(part)), .target = targets[all.size()], .is_main = all.empty()});
    return all;
  };
  const StoredMatrix stored = formats.read(checkpoint, spec);
  std::vector<Tensor> parts = cut(stored.format->widened(stored));
  std::vector<TensorView> targets;
  targets.reserve(parts.size());
  for (const Tensor& part : parts) targets.push_back(placer.storage.packed(dtype(), part.view().shape));
  placer.write(writes(std::move(parts), targets));
  placer.slots.add(spec.weight_name(), [=, &all = formats](Update& update, const std::string& name) {
    update.add(name, writes(cut(all.read_widened(update, name, spec.shape())), targets));
  });
  const auto elements = static_cast<double>(spec.shape().product());
  layout.work(spec.module, {.per_row = elements / Work::kSixteenBitRate,
                            .per_pass = Work::reading(spec.shape().product() * size_of(dtype()))});
  return targets;
}

NgramLookup WeightLoader::ngram_table(const NgramTableSpec& spec) const {
  return open_ngram_table(checkpoint, placer.slots, spec);
}

void WeightLoader::ignore(const std::string& name) const {
  checkpoint.skip(name);
  placer.slots.add_unused(name);
}

}  // namespace samebits
