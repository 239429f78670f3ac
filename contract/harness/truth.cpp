#include "harness/truth.hpp"

#include <algorithm>

#include "engine/sha256.hpp"

namespace samebits::contract {
namespace {

std::uint64_t seed_of(const std::string& text, int draw) {
  std::uint64_t seed = draw;
  for (const char letter : text) seed = random_bits(seed, static_cast<unsigned char>(letter));
  return seed;
}

Tensor initial_values(const Case& shape, const Operand& operand, int draw) {
  if (!operand.has_values()) return {};
  if (operand.describe) {
    Tensor tensor = poisoned(operand.dtype, operand.shape);
    const std::vector<std::int32_t> entries = operand.describe(draw, shape.whole());
    std::ranges::copy(entries, tensor.view().slice(0, 0, std::ssize(entries)).as<std::int32_t>());
    return tensor;
  }
  Tensor tensor(operand.dtype, operand.shape);
  operand.fill(tensor, {draw, seed_of(shape.name + "/" + operand.name, draw)});
  return tensor;
}

}  // namespace

Truth::Truth(const Case& shape, int draw_number) : draw(draw_number) {
  for (const Operand& operand : shape.operands) {
    initial.push_back(initial_values(shape, operand, draw));
    inputs.entries.emplace_back(operand.name,
                                TensorView::packed(initial.back().view().data, operand.dtype, operand.shape));
  }
  inputs = shape.narrowed(inputs, draw, shape.whole());

  for (const Sample& sample : shape.samples.empty() ? std::vector<Sample>(1) : shape.samples) {
    Views views = inputs;
    for (std::size_t i = 0; i < shape.operands.size(); ++i) {
      auto& [name, view] = views.entries[i];
      view = cropped(view, name, sample);
      if (!shape.operands[i].written) continue;
      results.push_back({i, sample,
                         shape.operands[i].has_values() ? Tensor::copy_of(view, Device::cpu())
                                                        : poisoned(view.dtype, view.shape)});
      view = results.back().values;
    }
    shape.bind(views).run();
  }
}

std::string sha256_of(const std::vector<Piece>& pieces) {
  Sha256 hash;
  for (const Piece& piece : pieces)
    hash.add({piece.values.as<std::byte>(), piece.values.view().span_bytes()});
  return hash.digest();
}

}  // namespace samebits::contract
