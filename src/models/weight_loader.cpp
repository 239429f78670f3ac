#include "models/weight_loader.hpp"

#include "checkpoint/exl3_layout.hpp"
#include "core/check.hpp"
#include "core/refuse.hpp"
#include "models/expert_loader.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

WeightLoader::WeightLoader(Checkpoint& checkpoint, Storage& storage, WeightSlots& slots,
                           const LoadOptions& options, Quantization scheme)
    : checkpoint_(checkpoint),
      placer_(checkpoint, storage, slots, options, scheme.fp8.ue8m0),
      matrices_{.exl3 = scheme.exl3} {
  if (scheme.exl3 && placer_.quantizes()) {
    refuse("an EXL3 checkpoint is already quantized, and cannot be quantized to fp8 on load");
  }
}

TensorView WeightLoader::embedding(const std::string& module, std::int64_t vocabulary, std::int64_t hidden) {
  embedding_name_ = module + ".weight";
  stored_embedding_ = checkpoint_.take_unaligned(embedding_name_, {vocabulary, hidden}, kHalfTypes);
  matrices_.dtype = stored_embedding_.dtype;
  const Pending table{module, {.weight = stored_embedding_}, matrices_.dtype};
  embedding_ = place({&table, 1}).weight;
  return embedding_;
}

TensorView WeightLoader::norm(const std::string& module, std::int64_t size, bool adds_one) {
  if (adds_one) return small(module + ".weight", {size}, true);
  const TensorView stored = checkpoint_.take_unaligned(module + ".weight", {size}, kFloatTypes);
  const TensorView placed = placer_.place(stored);
  placer_.slots().add(module + ".weight", {{{.weight = placed}}, placer_.stays_mapped(stored, stored.dtype)});
  return placed;
}

TensorView WeightLoader::small(const std::string& name, const Dims& shape, bool adds_one) {
  const TensorView stored = checkpoint_.take_unaligned(name, shape, kFloatTypes);
  const Derivation derivation{shape, stored.dtype, adds_one};
  const TensorView placed = placer_.copy_of(derivation.apply(stored));
  placer_.slots().add(name, {.parts = {{.weight = placed}}, .derivation = derivation});
  return placed;
}

TensorView WeightLoader::fixed(const std::string& name, const Dims& shape, std::span<const DType> dtypes) {
  const TensorView stored = checkpoint_.take_unaligned(name, shape, dtypes);
  placer_.slots().add(name, {.fixed = stored});
  return stored;
}

WeightLoader::Pending WeightLoader::take(const Module& module, std::int64_t inputs) {
  Pending pending{module.name,
                  matrices_.take(checkpoint_, module.name, {module.outputs, inputs}, module.has_bias),
                  matrices_.dtype};
  if ((placer_.quantizes() && !module.as_stored) || pending.stored.scale) pending.dtype = DType::e4m3;
  return pending;
}

Linear WeightLoader::aligned_linear(const std::string& module, std::int64_t outputs, std::int64_t inputs) {
  const Module wanted{.name = module, .outputs = outputs, .as_stored = true};
  if (matrices_.is_exl3(checkpoint_, module)) return linear({wanted}, inputs);
  const Pending pending = take(wanted, inputs);
  return {.projections = {copy_stacked({&pending, 1})}, .ue8m0 = placer_.ue8m0()};
}

Linear WeightLoader::linear(const std::vector<Module>& modules, std::int64_t inputs) {
  Linear layer{.ue8m0 = placer_.ue8m0()};
  std::vector<Pending> stack;
  const auto place_stack = [&] {
    if (!stack.empty()) layer.projections.emplace_back(place(stack));
    stack.clear();
  };
  for (const Module& module : modules) {
    if (matrices_.is_exl3(checkpoint_, module.name)) {
      place_stack();
      layer.projections.emplace_back(load_exl3(module, inputs));
      continue;
    }
    Pending next = take(module, inputs);
    if (!stack.empty() &&
        (stays_mapped(stack.back()) || stays_mapped(next) || !next.stacks_under(stack.back()))) {
      place_stack();
    }
    stack.push_back(std::move(next));
  }
  place_stack();
  return layer;
}

Linear WeightLoader::head(const std::string& module, bool tied) {
  if (!tied || matrices_.is_exl3(checkpoint_, module) ||
      (matrices_.exl3 && checkpoint_.holds(module + ".weight"))) {
    return linear({{.name = module, .outputs = embedding_.shape[0], .as_stored = true}}, embedding_.shape[1]);
  }
  if (const std::optional<TensorView> duplicate = checkpoint_.take_if_present(module + ".weight")) {
    if (!same_content(*duplicate, stored_embedding_, placer_.evicting())) {
      refuse("config.json sets tie_word_embeddings, but tensor {}.weight differs from the embeddings",
             module);
    }
  }
  placer_.slots().add_alias(module + ".weight", embedding_name_);
  return {.projections = {Projection{.weight = embedding_}}};
}

Experts WeightLoader::experts(const std::string& module, const ExpertSizes& sizes) {
  return ExpertLoader(checkpoint_, placer_, matrices_, module, sizes).load();
}

void WeightLoader::ignore(const std::string& name) {
  checkpoint_.take_if_present(name);
  placer_.slots().add(name, {});
}

void WeightLoader::ignore_all_under(const std::string& prefix) {
  const NamedTensors& all = checkpoint_.tensors();
  for (auto next = all.lower_bound(prefix); next != all.end() && next->first.starts_with(prefix); ++next) {
    if (checkpoint_.holds(next->first)) ignore(next->first);
  }
}

void WeightLoader::finish() {
  checkpoint_.refuse_untaken();
  checkpoint_.evict_all();
  synchronize(placer_.device());
  placer_.report_progress();
}

Exl3Projection WeightLoader::load_exl3(const Module& module, std::int64_t inputs) {
  const StoredExl3 stored = take_exl3(checkpoint_, module.name, inputs, module.outputs, module.has_bias);
  Exl3Linear op{.trellis = placer_.place(stored.trellis),
                .suh = placer_.copy_of(stored.suh),
                .svh = placer_.copy_of(stored.svh),
                .codebook = stored.codebook,
                .input_exponent = exl3_input_exponent(stored.suh)};
  if (stored.bias) op.bias = placer_.copy_of(*stored.bias);
  placer_.slots().add_exl3(module.name);
  placer_.report_progress();
  return {op, module.outputs};
}

bool WeightLoader::Pending::stacks_under(const Pending& above) const {
  if (dtype != above.dtype || stored.bias.has_value() != above.stored.bias.has_value()) return false;
  if (stored.bias && above.stored.bias && stored.bias->dtype != above.stored.bias->dtype) return false;
  // A block of scales cannot span two modules.
  return dtype != DType::e4m3 || above.stored.weight.shape[0] % kFp8Block == 0;
}

Projection WeightLoader::place(std::span<const Pending> stack) {
  const StoredMatrix& first = stack.front().stored;
  const bool mapped = stays_mapped(stack.front());
  Projection placed = mapped ? Projection{.weight = first.weight, .bias = first.bias} : copy_stacked(stack);
  if (mapped && first.scale) placed.scale = placer_.copy_of(*first.scale);
  if (mapped) note(stack.front(), {placed.weight, placed.scale}, placed.bias, true);
  placer_.report_progress();
  return placed;
}

void WeightLoader::note(const Pending& pending, const ScaledWeight& weight,
                        const std::optional<TensorView>& bias, bool mapped) {
  placer_.slots().add(pending.module + ".weight", {{weight}, mapped});
  if (bias) placer_.slots().add(pending.module + ".bias", {{{.weight = *bias}}, mapped});
}

Projection WeightLoader::copy_stacked(std::span<const Pending> stack) {
  const StoredMatrix& first = stack.front().stored;
  std::int64_t outputs = 0;
  for (const Pending& pending : stack) outputs += pending.stored.weight.shape[0];
  const ScaledWeight room = placer_.allocate(stack.front().dtype, {outputs, first.weight.shape[1]});
  Projection whole{.weight = room.weight, .scale = room.scale};
  if (first.bias) whole.bias = placer_.allocate_packed(first.bias->dtype, {outputs});

  std::int64_t row = 0;
  for (const Pending& pending : stack) {
    const StoredMatrix& stored = pending.stored;
    const std::int64_t rows = stored.weight.shape[0];
    placer_.write(ScaledWeight::of(stored), room.rows(row, rows));
    std::optional<TensorView> bias;
    if (stored.bias && whole.bias) {
      bias = whole.bias->slice(0, row, rows);
      copy(*stored.bias, *bias);
    }
    note(pending, room.rows(row, rows), bias, false);
    row += rows;
  }
  return whole;
}

}  // namespace samebits
