#include "models/weight_loader.hpp"

#include <array>
#include <cstring>
#include <vector>

#include "checkpoint/convert.hpp"
#include "checkpoint/exl3_layout.hpp"
#include "core/check.hpp"
#include "core/refuse.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace {

bool same_content(const TensorView& one, const TensorView& other) {
  return one.dtype == other.dtype && one.shape == other.shape &&
         std::memcmp(one.data, other.data, one.span_bytes()) == 0;
}

}  // namespace

WeightLoader::WeightLoader(Checkpoint& checkpoint, Storage& storage, const LoadOptions& options,
                           Quantization scheme)
    : checkpoint_(checkpoint),
      storage_(storage),
      options_(options),
      scheme_(scheme),
      copies_(options.copy_weights || storage.device().is_cuda()) {
  if (scheme.exl3 && options.quant == Quant::fp8) {
    refuse("an EXL3 checkpoint is already quantized, and cannot be quantized to fp8 on load");
  }
}

TensorView WeightLoader::embedding(const std::string& module, std::int64_t vocabulary, std::int64_t hidden) {
  const Stored stored{.weight = checkpoint_.take(module + ".weight", {vocabulary, hidden}, kHalfTypes)};
  stored_embedding_ = stored.weight;
  embedding_ = place({&stored, 1}).weight;
  return embedding_;
}

TensorView WeightLoader::norm(const std::string& module, std::int64_t size) {
  const TensorView weight = checkpoint_.take(module + ".weight", {size}, kFloatTypes);
  return copies_ ? copy_of(weight) : weight;
}

Linear WeightLoader::linear(std::initializer_list<Module> modules, std::int64_t inputs, bool has_bias) {
  Linear layer{.ue8m0 = scheme_.fp8.ue8m0};
  std::vector<Stored> stack;
  const auto place_stack = [&] {
    if (!stack.empty()) layer.projections.emplace_back(place(stack));
    stack.clear();
  };
  for (const Module& module : modules) {
    if (is_exl3(module)) {
      place_stack();
      layer.projections.emplace_back(load_exl3(module, inputs, has_bias));
      continue;
    }
    Stored next = take(module, inputs, has_bias);
    next.quantize = options_.quant == Quant::fp8 && !next.scale;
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
  const Module own{module, embedding_.shape[0]};
  if (is_exl3(own)) return {.projections = {load_exl3(own, embedding_.shape[1], false)}};
  if (!tied || (scheme_.exl3 && checkpoint_.holds(module + ".weight"))) {
    const Stored stored = take(own, embedding_.shape[1], false);
    return {.projections = {place({&stored, 1})}, .ue8m0 = scheme_.fp8.ue8m0};
  }
  if (const std::optional<TensorView> duplicate = checkpoint_.take_if_present(module + ".weight")) {
    if (!same_content(*duplicate, stored_embedding_)) {
      refuse("config.json sets tie_word_embeddings, but tensor {}.weight differs from the embeddings",
             module);
    }
    checkpoint_.evict(*duplicate);
    checkpoint_.evict(stored_embedding_);
  }
  return {.projections = {Projection{.weight = embedding_}}};
}

void WeightLoader::finish() {
  checkpoint_.refuse_untaken();
  synchronize(storage_.device());
  report_progress();
}

bool WeightLoader::is_exl3(const Module& module) const {
  if (!holds_exl3(checkpoint_, module.name)) return false;
  if (!scheme_.exl3)
    refuse("tensor {}.trellis is EXL3, but config.json's quant_method is not exl3", module.name);
  return true;
}

Exl3Projection WeightLoader::load_exl3(const Module& module, std::int64_t inputs, bool has_bias) {
  const StoredExl3 stored = take_exl3(checkpoint_, module.name, inputs, module.outputs, has_bias);
  Exl3Linear op{.trellis = stored.trellis,
                .suh = copy_of(stored.suh),
                .svh = copy_of(stored.svh),
                .codebook = stored.codebook,
                .input_exponent = exl3_input_exponent(stored.suh)};
  if (stored.bias) op.bias = copy_of(*stored.bias);
  if (copies_ || !is_aligned(stored.trellis)) {
    op.trellis = copy_of(stored.trellis);
    checkpoint_.evict(stored.trellis);
  }
  report_progress();
  return {op, module.outputs};
}

// A module that the converter left plain. It writes those in f16, whatever the model's dtype, and they may be
// padded.
WeightLoader::Stored WeightLoader::take_beside_exl3(const Module& module, std::int64_t inputs,
                                                    bool has_bias) {
  const std::string name = module.name + ".weight";
  const Dims padded{exl3_padded(module.outputs), exl3_padded(inputs)};
  const Dims shape = checkpoint_.shape_of(name) == padded ? padded : Dims{module.outputs, inputs};
  const auto dtypes =
      embedding_.dtype == DType::bf16 ? std::vector{DType::bf16, DType::f16} : std::vector{DType::f16};
  const TensorView weight = checkpoint_.take(name, shape, dtypes);
  Stored stored{.weight = weight.slice(0, 0, module.outputs).slice(1, 0, inputs),
                .rounded = weight.dtype != embedding_.dtype};
  if (has_bias)
    stored.bias =
        checkpoint_.take(module.name + ".bias", {shape[0]}, kFloatTypes).slice(0, 0, module.outputs);
  return stored;
}

WeightLoader::Stored WeightLoader::take(const Module& module, std::int64_t inputs, bool has_bias) {
  if (scheme_.exl3) return take_beside_exl3(module, inputs, has_bias);
  const Dims shape{module.outputs, inputs};
  Stored stored{
      .weight = checkpoint_.take(module.name + ".weight", shape, std::array{embedding_.dtype, DType::e4m3})};
  if (stored.weight.dtype == DType::e4m3) {
    stored.scale = take_fp8_scales(checkpoint_, module.name, shape);
  } else {
    refuse_fp8_scales(checkpoint_, module.name);
  }
  if (has_bias) stored.bias = checkpoint_.take(module.name + ".bias", {module.outputs}, kFloatTypes);
  return stored;
}

bool WeightLoader::Stored::stacks_under(const Stored& above) const {
  if (is_fp8() != above.is_fp8()) return false;
  if (bias && above.bias && bias->dtype != above.bias->dtype) return false;
  // A block of scales cannot span two modules.
  return !is_fp8() || above.weight.shape[0] % kFp8Block == 0;
}

Projection WeightLoader::place(std::span<const Stored> stack) {
  const Stored& first = stack.front();
  Projection placed =
      stays_mapped(first) ? Projection{.weight = first.weight, .bias = first.bias} : copy_stacked(stack);
  if (stays_mapped(first) && first.scale) placed.scale = copy_of(*first.scale);
  report_progress();
  return placed;
}

Projection WeightLoader::copy_stacked(std::span<const Stored> stack) {
  const Stored& first = stack.front();
  const std::int64_t inputs = first.weight.shape[1];
  std::int64_t outputs = 0;
  for (const Stored& stored : stack) outputs += stored.weight.shape[0];

  Projection whole{.weight = storage_.aligned_rows(first.is_fp8() ? DType::e4m3 : stored_embedding_.dtype,
                                                   outputs, inputs)};
  if (first.is_fp8()) whole.scale = storage_.packed(DType::f32, {fp8_blocks(outputs), fp8_blocks(inputs)});
  if (first.bias) whole.bias = storage_.packed(first.bias->dtype, {outputs});

  std::int64_t row = 0;
  for (const Stored& stored : stack) {
    const std::int64_t rows = stored.weight.shape[0];
    const TensorView weight = whole.weight.slice(0, row, rows);
    const TensorView scale =
        whole.scale ? whole.scale->slice(0, row / kFp8Block, fp8_blocks(rows)) : TensorView{};
    if (stored.quantize) {
      quantize(stored.weight, weight, scale);
    } else if (stored.rounded) {
      copy(rounded_copy(stored.weight, weight.dtype), weight);
    } else {
      copy(stored.weight, weight);
    }
    if (stored.scale) copy(*stored.scale, scale);
    if (stored.bias && whole.bias) copy(*stored.bias, whole.bias->slice(0, row, rows));
    checkpoint_.evict(stored.weight);
    row += rows;
  }
  return whole;
}

void WeightLoader::quantize(const TensorView& weight, const TensorView& q, const TensorView& scale) const {
  const Device device = storage_.device();
  const Tensor staged = device.is_cuda() ? Tensor::copy_of(weight, device) : Tensor();
  Executor execute(device);
  execute(Fp8QuantizeWeight{.weight = device.is_cuda() ? staged.view() : weight,
                            .q = q,
                            .scale = scale,
                            .ue8m0 = scheme_.fp8.ue8m0});
  synchronize(device);  // Before the staged copy is freed.
}

TensorView WeightLoader::copy_of(const TensorView& source) {
  const TensorView target = storage_.packed(source.dtype, source.shape);
  copy(source, target);
  return target;
}

void WeightLoader::report_progress() const {
  if (options_.on_progress) options_.on_progress(checkpoint_.taken_bytes(), checkpoint_.total_bytes());
}

}  // namespace samebits
