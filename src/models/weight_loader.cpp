#include "models/weight_loader.hpp"

#include <array>
#include <cstring>
#include <vector>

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
                           Fp8Scheme scheme)
    : checkpoint_(checkpoint),
      storage_(storage),
      options_(options),
      scheme_(scheme),
      copies_(options.copy_weights || storage.device().is_cuda()) {}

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
  Linear layer{.ue8m0 = scheme_.ue8m0};
  std::vector<Stored> stack;
  for (const Module& module : modules) {
    Stored next = take(module, inputs, has_bias);
    next.quantize = options_.quant == Quant::fp8 && !next.scale;
    if (!stack.empty() &&
        (stays_mapped(stack.back()) || stays_mapped(next) || !next.stacks_under(stack.back()))) {
      layer.projections.push_back(place(stack));
      stack.clear();
    }
    stack.push_back(std::move(next));
  }
  layer.projections.push_back(place(stack));
  return layer;
}

Linear WeightLoader::head(const std::string& module, bool tied) {
  if (!tied) {
    const Stored stored = take({module, embedding_.shape[0]}, embedding_.shape[1], false);
    return {.projections = {place({&stored, 1})}, .ue8m0 = scheme_.ue8m0};
  }
  if (const std::optional<TensorView> duplicate = checkpoint_.take_if_present(module + ".weight")) {
    if (!same_content(*duplicate, stored_embedding_)) {
      refuse("config.json sets tie_word_embeddings, but tensor {}.weight differs from the embeddings",
             module);
    }
    checkpoint_.evict(*duplicate);
    checkpoint_.evict(stored_embedding_);
  }
  return {.projections = {{.weight = embedding_}}};
}

void WeightLoader::finish() {
  checkpoint_.refuse_untaken();
  synchronize(storage_.device());
  report_progress();
}

WeightLoader::Stored WeightLoader::take(const Module& module, std::int64_t inputs, bool has_bias) {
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

  Projection whole{
      .weight = storage_.aligned_rows(first.is_fp8() ? DType::e4m3 : first.weight.dtype, outputs, inputs)};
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
  execute(Fp8QuantizeWeight{
      .weight = device.is_cuda() ? staged.view() : weight, .q = q, .scale = scale, .ue8m0 = scheme_.ue8m0});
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
