#include "formats/fp8.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/check.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/gemm/adding/op.hpp"

namespace samebits {
namespace {

static_assert(Writer::kBandUnit % kFp8Block == 0, "a band must hold whole blocks of scales");

constexpr std::array kScaleTypes{DType::f32, DType::bf16, DType::f16, DType::e8m0};

// What the scales of a tensor may be called, the usual name first. Under every name, they multiply.
std::vector<std::string> scale_names(const std::string& weight) {
  constexpr std::string_view kWeight = ".weight";
  if (!weight.ends_with(kWeight)) return {weight + "_scale_inv"};
  const std::string module = weight.substr(0, weight.size() - kWeight.size());
  return {module + ".weight_scale_inv", module + ".scale", module + ".weight_scale"};
}

template <class IsPresent>
std::optional<std::string> find_scales(const std::string& weight, const IsPresent& is_present) {
  const std::vector<std::string> names = scale_names(weight);
  const auto found = std::ranges::find_if(names, is_present);
  return found == names.end() ? std::nullopt : std::optional(*found);
}

std::optional<std::string> find_scales(const std::string& weight, const CheckpointReader& checkpoint) {
  return find_scales(weight, [&](const std::string& name) { return checkpoint.holds(name); });
}

StoredTensor scales_in_f32(const std::string& name, const StoredTensor& scales) {
  if (std::ranges::count(kScaleTypes, scales.dtype()) == 0)
    refuse("tensor {} is {}, but must be f32 or bf16 or f16 or e8m0", name, to_string(scales.dtype()));
  if (scales.dtype() != DType::e8m0) return StoredTensor(scales.read_as(DType::f32));
  const Tensor codes = scales.read();
  Tensor wide(DType::f32, scales.shape());
  std::transform(codes.as<E8m0>(), codes.as<E8m0>() + codes.view().elements(), wide.as<float>(),
                 [](E8m0 code) { return widen(code); });
  return StoredTensor(std::move(wide));
}

}  // namespace

Dims fp8_scale_shape(Dims weight_shape) {
  for (const int axis : {-2, -1}) weight_shape[axis] = fp8_blocks(weight_shape[axis]);
  return weight_shape;
}

// A config's list of unquantized modules is often wrong, so the tensors decide.
bool Fp8Format::holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  const std::string name = spec.weight_name();
  if (!checkpoint.holds(name)) return false;
  if (checkpoint.peek(name).dtype() == DType::e4m3) return true;
  if (const auto scales = find_scales(name, checkpoint))
    refuse("tensor {} is a scale, but the weight beside it is not e4m3", *scales);
  return false;
}

StoredMatrix Fp8Format::read(CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  const std::string name = spec.weight_name();
  StoredMatrix matrix{this, spec, {{"weight", checkpoint.take(name, spec.shape(), std::array{DType::e4m3})}}};
  const auto scales = find_scales(name, checkpoint);
  if (!scales) {
    refuse("tensor {} is e4m3, but has no {} beside it", name,
           spec.stacked > 0 ? scale_names(name).front() : "weight_scale_inv, scale or weight_scale");
  }
  matrix.parts["scale"] =
      scales_in_f32(*scales, checkpoint.take(*scales, fp8_scale_shape(spec.shape()), kScaleTypes));
  if (spec.has_bias)
    matrix.parts["bias"] = checkpoint.take(spec.module + ".bias", {spec.outputs}, kFloatTypes);
  return matrix;
}

std::vector<StoredMatrix> Fp8Format::read_shards(CheckpointReader& checkpoint, const MatrixSpec& spec,
                                                 std::int64_t shards) const {
  const std::int64_t rows = spec.outputs / shards;
  const Dims restarted{shards * fp8_blocks(rows), fp8_blocks(spec.inputs)};
  const auto name = find_scales(spec.weight_name(), checkpoint);
  if (shards == 1 || rows % kFp8Block == 0 || !name || checkpoint.peek(*name).shape() != restarted)
    return {read(checkpoint, spec)};

  const StoredTensor& weight = checkpoint.take(spec.weight_name(), spec.shape(), std::array{DType::e4m3});
  const StoredTensor scales = scales_in_f32(*name, checkpoint.take(*name, restarted, kScaleTypes));
  std::vector<StoredMatrix> pieces;
  pieces.reserve(shards);
  for (std::int64_t shard = 0; shard < shards; ++shard) {
    const MatrixSpec own{fmt::format("{}.shard{}", spec.module, shard), rows, spec.inputs};
    StoredMatrix& piece = pieces.emplace_back(StoredMatrix{this, own});
    piece.parts["weight"] = weight.slice(0, shard * rows, rows);
    piece.parts["scale"] = scales.slice(0, shard * fp8_blocks(rows), fp8_blocks(rows));
  }
  return pieces;
}

Tensor Fp8Format::widened(const StoredMatrix& matrix) const {
  const Tensor codes = matrix.parts.at("weight").read();
  const Tensor scales = matrix.parts.at("scale").read();
  const std::int64_t columns = codes.view().shape[1];
  Tensor wide(dtype(), codes.view().shape);
  parallel_for(codes.view().shape[0], kFp8Block, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) {
      const float* own = scales.as<float>() + row / kFp8Block * fp8_blocks(columns);
      for (std::int64_t i = 0; i < columns; ++i) {
        store_float(wide.view().data, dtype(), row * columns + i,
                    widen(codes.as<E4m3>()[row * columns + i]) * own[i / kFp8Block]);
      }
    }
  });
  return wide;
}

Rows Fp8Format::allocate(Storage& storage, const Dims& shape) const {
  return {storage.aligned_rows(DType::e4m3, shape), storage.packed(DType::f32, fp8_scale_shape(shape))};
}

StoredMatrix Fp8Format::read_update(Update& update, const std::string& name, const Dims& shape) const {
  const auto scales =
      find_scales(name, [&](const std::string& other) { return update.tensors().contains(other); });
  const StoredTensor& weight = update.take(name, shape);
  if (weight.dtype() != DType::e4m3) {
    if (scales) refuse("tensor {} is a scale, but the weight beside it is not e4m3", *scales);
    return dense_.matrix_of(update.take_floats(name, shape, " or e4m3"));
  }
  if (!scales)
    refuse("tensor {} is e4m3, so {} must come in the same update", name, scale_names(name).front());
  return {
      this,
      {.outputs = shape[-2], .inputs = shape[-1]},
      {{"weight", weight}, {"scale", scales_in_f32(*scales, update.take(*scales, fp8_scale_shape(shape)))}}};
}

std::vector<Write> Fp8Format::writes(const StoredMatrix& source, const Rows& target) const {
  const TensorView scale = target.scale.value_or(TensorView{});
  if (source.format == this) {
    return {{.source = source.parts.at("weight"), .target = target.weight},
            {.source = source.parts.at("scale"), .target = scale, .is_main = false}};
  }
  const auto quantize = [weight = target.weight, scale, ue8m0 = ue8m0_](const TensorView& band,
                                                                        std::int64_t first) {
    run(Fp8QuantizeWeight{.weight = band,
                          .q = weight.slice(0, first, band.shape[0]),
                          .scale = scale.slice(0, first / kFp8Block, fp8_blocks(band.shape[0])),
                          .ue8m0 = ue8m0});
  };
  return {{.source = source.parts.at("weight"),
           .target = target.weight,
           .encode = quantize,
           .encoded_from = dtype()}};
}

Product Fp8Format::product(const Rows& rows, const std::optional<TensorView>& bias) const {
  const Fp8Gemm prepared{
      .b = rows.weight, .b_scale = rows.scale.value_or(TensorView{}), .bias = bias, .constant_weights = true};
  const auto gemm = [prepared](const Input& input, const TensorView& out) {
    Fp8Gemm op = prepared;
    op.a = input.values;
    op.a_scale = input.scales;
    op.out = out;
    return op;
  };
  return gemm_product<AddingFp8Gemm>(rows.weight, {.quantized = true, .ue8m0 = ue8m0_}, gemm);
}

ExpertProducts Fp8Format::experts(const StackedWeights& gate, const StackedWeights& up,
                                  const StackedWeights& down) const {
  return expert_products(Fp8Moe{.gate = gate, .up = up, .down = down, .ue8m0 = ue8m0_});
}

}  // namespace samebits
