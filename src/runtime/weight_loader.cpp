#include "runtime/weight_loader.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/check.hpp"

namespace samebits {
namespace {

// A matrix, and the format that it is to be placed in.
struct Part {
  StoredMatrix matrix;
  const Format* format;

  void keep(Share outputs) {
    if (outputs.count < matrix.spec.outputs)
      matrix = matrix.format->shard(matrix, outputs.first, outputs.count);
  }
};

// Those that a run touches, of a matrix with so many outputs.
Share blocks_of(Share run, std::int64_t outputs) {
  constexpr std::int64_t kBlock = Shares::kBlock;
  const std::int64_t first = std::max<std::int64_t>(run.first, 0) / kBlock * kBlock;
  return {first, std::min(round_up(run.end(), kBlock), outputs) - first};
}

std::vector<Part> read_parts(const WeightLoader& loader, const std::vector<WeightLoader::Module>& modules,
                             std::int64_t inputs) {
  std::vector<Part> parts;
  for (const WeightLoader::Module& module : modules) {
    const MatrixSpec spec{module.name, module.outputs, inputs, module.has_bias, 0, module.is_bare};
    std::vector<StoredMatrix> pieces = loader.formats.read_shards(loader.checkpoint, spec, module.shards);
    const Format* format = module.as_stored ? pieces.front().format : &loader.formats.placed(pieces.front());
    loader.formats_used.insert(format->name());
    for (Share run : module.only.empty() ? std::vector{Share{0, module.outputs}} : module.only) {
      for (const StoredMatrix& piece : pieces) {
        const std::int64_t size = piece.spec.outputs;
        if (run.first < size && run.end() > 0)
          parts.emplace_back(Part{piece, format}).keep(blocks_of(run, size));
        run.first -= size;
      }
    }
    if (pieces.size() == 1) continue;
    loader.placer.slots.add(spec.weight_name(), [](Update& /*update*/, const std::string& name) {
      refuse("tensor {} has blocks of scales for each of its shards, and cannot be replaced in place", name);
    });
  }
  return parts;
}

// Keeps this rank's blocks, of all that lie side by side.
Shares divide(std::vector<Part>& parts, const Ranks& ranks) {
  std::vector<std::int64_t> edges{0};
  for (const Part& part : parts) {
    const std::int64_t end = edges.back() + part.matrix.spec.outputs;
    while (edges.back() < end) edges.push_back(std::min(edges.back() + Shares::kBlock, end));
  }
  Shares columns =
      ranks.shares(std::ssize(edges) - 1).mapped([&](std::int64_t block) { return edges[block]; });

  std::vector<Part> held;
  std::int64_t end = 0;
  for (Part& part : parts) {
    const std::int64_t start = std::exchange(end, end + part.matrix.spec.outputs);
    const std::int64_t first = std::max(start, columns.held().first);
    const std::int64_t count = std::min(end, columns.held().end()) - first;
    if (count > 0) held.emplace_back(std::move(part)).keep({first - start, count});
  }
  parts = std::move(held);
  return columns;
}

Linear load_linear(const WeightLoader& loader, const std::vector<WeightLoader::Module>& modules,
                   std::int64_t inputs, const Ranks& ranks) {
  const std::size_t bytes_before = loader.placer.storage.bytes();
  std::vector<Part> parts = read_parts(loader, modules, inputs);
  Linear layer{.columns = divide(parts, ranks)};
  std::vector<StoredMatrix> neighbours;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    neighbours.push_back(std::move(parts[i].matrix));
    if (i + 1 < parts.size() && parts[i + 1].format == parts[i].format) continue;
    std::ranges::move(parts[i].format->place(loader.placer, neighbours), std::back_inserter(layer.products));
    neighbours.clear();
  }
  if (layer.reads().quantized) loader.layout.reserve_quantized(inputs);
  const double rate = layer.reads().quantized ? Work::kFp8Rate : Work::kSixteenBitRate;
  loader.layout.work(modules.front().name,
                     {.per_row = static_cast<double>(layer.columns.held().count * inputs) / rate,
                      .per_pass = Work::reading(loader.placer.storage.bytes() - bytes_before)});
  return layer;
}

}  // namespace

Linear WeightLoader::linear(const std::vector<Module>& modules, std::int64_t inputs) const {
  return load_linear(*this, modules, inputs, ranks);
}

Linear WeightLoader::linear(const std::vector<Module>& modules, const Shares& inputs) const {
  Linear layer = linear(modules, inputs.total());
  layer.inputs = inputs;
  return layer;
}

Linear WeightLoader::local(const std::vector<Module>& modules, std::int64_t inputs) const {
  return load_linear(*this, modules, inputs, Ranks::alone());
}

Linear WeightLoader::table(const std::string& module, std::int64_t rows, std::int64_t columns) const {
  const StoredMatrix stored = formats.dense().read(checkpoint, {module, rows, columns});
  return {formats.dense().place(placer, {&stored, 1}), Shares(rows)};
}

// Every rank checks every expert's tensors, so that all refuse alike. Only its own are read.
DealtExperts::Held WeightLoader::experts(const std::string& module, const ExpertSizes& sizes,
                                         const ProjectionNames& projections, int headroom) const {
  StoredExperts stored = formats.read_experts(checkpoint, module, sizes, 0, sizes.experts, projections);
  const Share held = (ranks.shares(sizes.experts) * stored.pieces_per_expert).held();
  stored.pieces.resize(held.end());
  stored.pieces.erase(stored.pieces.begin(), stored.pieces.begin() + held.first);
  stored.headroom = headroom;
  const Format& format = formats.placed(stored.pieces.front()[0]);
  formats_used.insert(format.name());
  return {format.place_experts(placer, stored), stored.pieces_per_expert};
}

TensorView WeightLoader::vector(const std::string& name, const Dims& shape, bool adds_one) const {
  const StoredTensor& stored = checkpoint.take(name, shape, kFloatTypes);
  const DType kept = formats.dense().vector_dtype(stored.dtype());
  const TensorView placed = placer.storage.packed(adds_one ? DType::f32 : kept, {shape.product()});
  placer.place_vector(name, stored, kept, placed, adds_one);
  return placed;
}

TensorView WeightLoader::vector_of(const std::string& name, const Dims& shape,
                                   const std::vector<Share>& runs) const {
  std::int64_t kept = 0;
  for (const Share& run : runs) kept += run.count;
  if (kept == shape[0]) return vector(name, shape);
  const StoredTensor& stored = checkpoint.take(name, shape, kFloatTypes);
  const std::int64_t each = shape.product() / shape[0];
  const TensorView placed =
      placer.storage.packed(formats.dense().vector_dtype(stored.dtype()), {kept * each});
  std::int64_t first = 0;
  for (const Share& run : runs) {
    placer.place_vector(name, stored.slice(0, run.first, run.count), placed.dtype,
                        placed.slice(0, std::exchange(first, first + run.count * each), run.count * each));
  }
  return placed;
}

TensorView WeightLoader::in_f32(const std::string& name, const Dims& shape) const {
  return joined_in_f32({name}, shape, {0, shape[0]}).reshape(shape);
}

TensorView WeightLoader::joined_in_f32(const std::vector<std::string>& names, const Dims& shape,
                                       Share run) const {
  const std::int64_t each = shape.product() / shape[0] * run.count;
  const TensorView placed = placer.storage.packed(DType::f32, {std::ssize(names) * each});
  std::int64_t first = 0;
  for (const std::string& name : names)
    placer.place_vector(name, checkpoint.take(name, shape, kFloatTypes).slice(0, run.first, run.count),
                        DType::f32, placed.slice(0, std::exchange(first, first + each), each));
  return placed;
}

TensorView WeightLoader::indices(const std::string& name, const Dims& shape, std::int64_t limit) const {
  static constexpr std::array kTypes{DType::i64, DType::i32};
  const auto write_from = [limit, target = placer.storage.packed(DType::i32, shape)](
                              const std::string& given, const StoredTensor& stored) {
    if (std::ranges::count(kTypes, stored.dtype()) == 0)
      refuse("tensor {} is {}, but must be i64 or i32", given, to_string(stored.dtype()));
    const Tensor wide = stored.read();
    Tensor narrow(DType::i32, target.shape);
    for (std::int64_t i = 0; i < target.elements(); ++i) {
      const std::int64_t index =
          stored.dtype() == DType::i64 ? wide.as<std::int64_t>()[i] : wide.as<std::int32_t>()[i];
      if (index < 0 || index >= limit)
        refuse("tensor {} holds {}, but must hold numbers from 0 to {}", given, index, limit - 1);
      narrow.as<std::int32_t>()[i] = static_cast<std::int32_t>(index);
    }
    return Write{.source = StoredTensor(std::move(narrow)), .target = target};
  };
  const Write write = write_from(name, checkpoint.take(name, shape, kTypes));
  placer.write({write});
  placer.slots.add(name, [=](Update& update, const std::string& given) {
    update.add(given, {write_from(given, update.take(given, shape))});
  });
  return write.target;
}

std::vector<TensorView> WeightLoader::rearranged(const MatrixSpec& spec, const std::vector<Dims>& shapes,
                                                 const Cut& cut) const {
  std::vector<TensorView> targets;
  std::int64_t elements = 0;
  for (const Dims& shape : shapes)
    elements += targets.emplace_back(placer.storage.packed(dtype(), shape)).elements();
  const auto writes = [cut, targets](const Tensor& matrix) {
    std::vector<Tensor> parts;
    parts.reserve(targets.size());
    for (const TensorView& target : targets) parts.emplace_back(matrix.view().dtype, target.shape);
    cut(matrix, parts);
    std::vector<Write> all;
    all.reserve(parts.size());
    for (Tensor& part : parts)
      all.push_back(
          {.source = StoredTensor(std::move(part)), .target = targets[all.size()], .is_main = all.empty()});
    return all;
  };
  const StoredMatrix stored = formats.read(checkpoint, spec);
  if (!placer.writer.is_dry()) placer.write(writes(stored.format->widened(stored)));
  placer.slots.add(spec.weight_name(), [=, &all = formats](Update& update, const std::string& name) {
    update.add(name, writes(all.read_widened(update, name, spec.shape())));
  });
  layout.work(spec.module, {.per_row = static_cast<double>(elements) / Work::kSixteenBitRate,
                            .per_pass = Work::reading(elements * size_of(dtype()))});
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
