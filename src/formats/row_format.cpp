#include "formats/row_format.hpp"

#include <utility>

#include "core/portable.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

Rows rows_at(const Rows& stack, std::int64_t index) {
  const auto matrix = [&](const TensorView& view) {
    return view.slice(0, index, 1).reshape({view.shape[1], view.shape[2]});
  };
  Rows one{matrix(stack.weight)};
  if (stack.scale) one.scale = matrix(*stack.scale);
  return one;
}

std::optional<DType> bias_dtype(const StoredMatrix& matrix) {
  return matrix.spec.has_bias ? std::optional(matrix.parts.at("bias").dtype()) : std::nullopt;
}

}  // namespace

StoredMatrix matrix_at(StoredMatrix stack, std::int64_t index) {
  stack.spec.stacked = 0;
  for (auto& [name, part] : stack.parts) part = part.at(index);
  return stack;
}

std::array<StoredMatrix, 2> halves_of(const StoredMatrix& gate_up, const std::string& name) {
  const Format& format = *gate_up.format;
  const std::int64_t half = gate_up.spec.outputs / 2;
  if (half % format.block() != 0) {
    refuse("tensor {} has a block of scales that spans gate and up, as {} is no multiple of {}", name, half,
           format.block());
  }
  return {format.shard(gate_up, 0, half), format.shard(gate_up, half, half)};
}

StoredMatrix RowFormat::shard(StoredMatrix matrix, std::int64_t first, std::int64_t count) const {
  matrix.spec.outputs = count;
  for (auto& [name, part] : matrix.parts)
    part = name == "scale" ? part.slice(0, first / block(), ceil_div(count, block()))
                           : part.slice(0, first, count);
  return matrix;
}

// No order depends on N, so stacking changes no bit. But a block of scales cannot span two modules.
bool RowFormat::stacks_under(const StoredMatrix& below, const StoredMatrix& above) const {
  return bias_dtype(below) == bias_dtype(above) && above.spec.outputs % block() == 0;
}

std::vector<Product> RowFormat::place(const Placer& placer, std::span<const StoredMatrix> neighbours) const {
  std::vector<Product> products;
  while (!neighbours.empty()) {
    std::size_t count = 1;
    while (count < neighbours.size() && stacks_under(neighbours[count], neighbours[count - 1])) ++count;
    products.push_back(place_stack(placer, neighbours.first(count)));
    neighbours = neighbours.subspan(count);
  }
  return products;
}

Product RowFormat::place_stack(const Placer& placer, std::span<const StoredMatrix> stack) const {
  std::int64_t outputs = 0;
  for (const StoredMatrix& matrix : stack) outputs += matrix.spec.outputs;
  const Rows whole = allocate(placer.storage, {outputs, stack.front().spec.inputs});
  std::optional<TensorView> bias;
  if (const std::optional<DType> stored = bias_dtype(stack.front()))
    bias = placer.storage.packed(vector_dtype(*stored), {outputs});

  std::int64_t first = 0;
  for (const StoredMatrix& matrix : stack) {
    const std::int64_t count = matrix.spec.outputs;
    Rows own{whole.weight.slice(0, first, count)};
    if (whole.scale) own.scale = whole.scale->slice(0, first / block(), ceil_div(count, block()));
    fill(placer, matrix, own);
    if (bias)
      placer.place_vector(matrix.spec.module + ".bias", matrix.parts.at("bias"), bias->dtype,
                          bias->slice(0, first, count));
    first += count;
  }
  return product(whole, bias);
}

void RowFormat::fill(const Placer& placer, const StoredMatrix& source, const Rows& target) const {
  placer.write(writes(source, target));
  placer.slots.add(source.spec.weight_name(), [this, target](Update& update, const std::string& name) {
    update.add(name, writes(read_update(update, name, target.weight.shape), target));
  });
}

// The ops need evenly spaced experts, which files need not have.
ExpertProducts RowFormat::place_experts(const Placer& placer, const StoredExperts& stored) const {
  std::vector<Rows> stacks;
  for (const StoredMatrix& matrix : stored.pieces.front())
    stacks.push_back(
        allocate(placer.storage, {std::ssize(stored.pieces), matrix.spec.outputs, matrix.spec.inputs}));
  for (std::int64_t expert = 0; expert < std::ssize(stored.pieces); ++expert) {
    for (std::size_t i = 0; i < stacks.size(); ++i)
      fill(placer, stored.pieces[expert][i], rows_at(stacks[i], expert));
  }
  // A trainer's experts are often fused though its checkpoint's are not.
  placer.slots.add(stored.module + ".gate_up_proj", fused_slot({stacks[0], stacks[1]}));
  placer.slots.add(stored.module + ".down_proj", fused_slot({stacks[2]}));
  const auto operand = [&](std::size_t i) {
    return StackedWeights{.weight = stacks[i].weight, .scale = stacks[i].scale};
  };
  return experts(operand(0), operand(1), operand(2));
}

// Gate and up are encoded apart, so that no block of scales spans both.
Slot RowFormat::fused_slot(const std::vector<Rows>& stacks) const {
  return [this, stacks](Update& update, const std::string& name) {
    Dims shape = stacks.front().weight.shape;
    shape[1] *= std::ssize(stacks);
    const StoredMatrix fused = read_update(update, name, shape);
    for (std::int64_t expert = 0; expert < shape[0]; ++expert) {
      const StoredMatrix own = matrix_at(fused, expert);
      for (std::size_t i = 0; i < stacks.size(); ++i)
        update.add(name,
                   writes(stacks.size() == 1 ? own : halves_of(own, name)[i], rows_at(stacks[i], expert)));
    }
  };
}

}  // namespace samebits
