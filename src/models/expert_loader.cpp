#include "models/expert_loader.hpp"

#include <vector>

#include "core/refuse.hpp"

namespace samebits {
namespace {

StackedWeights operand_of(const ScaledWeight& stack) {
  return {.weight = stack.weight, .scale = stack.scale};
}

}  // namespace

Experts ExpertLoader::load() {
  const ExpertLayout layout = expert_layout(checkpoint_, matrices_, module_);
  if (layout == ExpertLayout::exl3) return Experts(load_exl3());
  const Stacks stacks = layout == ExpertLayout::fused ? load_fused() : load_separate();
  note(stacks);
  const auto& [gate, up, down] = stacks;
  if (!gate.scale) {
    return Experts(DenseMoe{.gate = operand_of(gate), .up = operand_of(up), .down = operand_of(down)});
  }
  return Experts(Fp8Moe{
      .gate = operand_of(gate), .up = operand_of(up), .down = operand_of(down), .ue8m0 = placer_.ue8m0()});
}

// Under both kinds of name: a trainer's experts are often fused though its checkpoint's are not.
void ExpertLoader::note(const Stacks& stacks) {
  const auto& [gate, up, down] = stacks;
  WeightSlots& slots = placer_.slots();
  slots.add(module_ + ".gate_up_proj", {{gate, up}, mapped_});
  slots.add(module_ + ".down_proj", {{down}, mapped_});
  for (std::int64_t expert = 0; expert < sizes_.experts; ++expert) {
    const auto names = expert_modules(module_, expert);
    for (std::size_t i = 0; i < stacks.size(); ++i) {
      slots.add(names[i] + ".weight", {{stacks[i].at(expert)}, mapped_});
    }
  }
}

DType ExpertLoader::dtype_following(const StoredMatrix& first) const {
  return placer_.quantizes() || first.scale ? DType::e4m3 : matrices_.dtype;
}

void ExpertLoader::require_format(const std::string& name, const StoredMatrix& stored, DType dtype) const {
  if (dtype_following(stored) == dtype) return;
  refuse("tensor {} is {}, but the experts before it are {}: a layer's experts must share a format", name,
         to_string(stored.weight.dtype), to_string(dtype));
}

// The ops need evenly spaced experts, which files do not have, so these are copied even on the CPU.
ExpertLoader::Stacks ExpertLoader::load_separate() {
  Stacks stacks;
  DType dtype = matrices_.dtype;
  for (std::int64_t expert = 0; expert < sizes_.experts; ++expert) {
    const auto stored = take_separate_expert(checkpoint_, matrices_, module_, expert, sizes_);
    const auto names = expert_modules(module_, expert);
    if (expert == 0) dtype = dtype_following(stored[0]);
    for (std::size_t i = 0; i < stacks.size(); ++i) {
      const Dims& shape = stored[i].weight.shape;
      require_format(names[i] + ".weight", stored[i], dtype);
      if (expert == 0) stacks[i] = placer_.allocate(dtype, {sizes_.experts, shape[0], shape[1]});
      placer_.write(ScaledWeight::of(stored[i]), stacks[i].at(expert));
    }
    placer_.report_progress();
  }
  return stacks;
}

ExpertLoader::Stacks ExpertLoader::load_fused() {
  const FusedExperts fused = take_fused_experts(checkpoint_, matrices_, module_, sizes_);
  const DType dtype = dtype_following(fused.gate_up);
  require_format(module_ + ".down_proj", fused.down, dtype);
  // Gate and up are quantized apart, so that no block of scales spans both.
  const ScaledWeight gate_up = ScaledWeight::of(fused.gate_up);
  const Stacks stacks{place_fused(gate_up.rows(0, sizes_.intermediate), dtype),
                      place_fused(gate_up.rows(sizes_.intermediate, sizes_.intermediate), dtype),
                      place_fused(ScaledWeight::of(fused.down), dtype)};
  placer_.report_progress();
  return stacks;
}

ScaledWeight ExpertLoader::place_fused(const ScaledWeight& stored, DType dtype) {
  if (placer_.stays_mapped(stored.weight, dtype)) {
    mapped_ = true;
    ScaledWeight mapped{.weight = stored.weight};
    if (stored.scale) {
      const ScaledWeight from{.weight = *stored.scale};
      const ScaledWeight to{.weight = placer_.allocate_packed(DType::f32, stored.scale->shape)};
      for (std::int64_t expert = 0; expert < sizes_.experts; ++expert) {
        copy(from.at(expert).weight, to.at(expert).weight);
      }
      mapped.scale = to.weight;
    }
    return mapped;
  }
  const ScaledWeight stack = placer_.allocate(dtype, stored.weight.shape);
  for (std::int64_t expert = 0; expert < sizes_.experts; ++expert) {
    placer_.write(stored.at(expert), stack.at(expert));
  }
  return stack;
}

Exl3Experts ExpertLoader::load_exl3() {
  const StoredExl3Experts stored = take_exl3_experts(checkpoint_, module_, sizes_);
  placer_.slots().add_exl3(module_);
  const auto layer_of = [](const StoredExl3& layer) {
    return Exl3Layer{
        .trellis = layer.trellis, .suh = layer.suh, .svh = layer.svh, .codebook = layer.codebook};
  };
  std::vector<Exl3Expert> pieces;
  pieces.reserve(stored.pieces.size());
  for (const auto& [gate, up, down] : stored.pieces)
    pieces.push_back({layer_of(gate), layer_of(up), layer_of(down)});
  Exl3Experts experts = [&] {
    try {
      return Exl3Experts(pieces, placer_.device(), stored.pieces_per_expert);
    } catch (const InvalidArgument& problem) {
      refuse("{}: {}", module_, problem.what());
    }
  }();
  placer_.report_progress();
  return experts;
}

}  // namespace samebits
