#include "formats/dense.hpp"

#include "core/check.hpp"
#include "core/portable.hpp"
#include "ops/gemm/adding/op.hpp"

namespace samebits {

StoredMatrix DenseFormat::read(CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  const std::string name = spec.weight_name();
  const Dims padded{round_up(spec.outputs, padding_), round_up(spec.inputs, padding_)};
  const Dims shape = spec.stacked == 0 && checkpoint.peek(name).shape() == padded ? padded : spec.shape();
  StoredMatrix matrix{this, spec};
  matrix.parts["weight"] =
      checkpoint.take(name, shape, kFloatTypes).slice(-2, 0, spec.outputs).slice(-1, 0, spec.inputs);
  if (spec.has_bias)
    matrix.parts["bias"] =
        checkpoint.take(spec.module + ".bias", {shape[0]}, kFloatTypes).slice(0, 0, spec.outputs);
  return matrix;
}

StoredMatrix DenseFormat::matrix_of(const StoredTensor& weight) const {
  return {this, {.outputs = weight.shape()[-2], .inputs = weight.shape()[-1]}, {{"weight", weight}}};
}

Rows DenseFormat::allocate(Storage& storage, const Dims& shape) const {
  return {storage.aligned_rows(dtype(), shape)};
}

StoredMatrix DenseFormat::read_update(Update& update, const std::string& name, const Dims& shape) const {
  return matrix_of(update.take_floats(name, shape));
}

std::vector<Write> DenseFormat::writes(const StoredMatrix& source, const Rows& target) const {
  return {{.source = source.parts.at("weight"), .target = target.weight}};
}

Product DenseFormat::product(const Rows& rows, const std::optional<TensorView>& bias) const {
  const auto gemm = [weight = rows.weight, bias](const Input& input, const TensorView& out) {
    return DenseGemm{.a = input.plain, .b = weight, .out = out, .bias = bias, .constant_weights = true};
  };
  Product product = gemm_product<AddingDenseGemm>(rows.weight, {.plain = true}, gemm);
  product.plain_matrix = rows.weight;
  return product;
}

ExpertProducts DenseFormat::experts(const StackedWeights& gate, const StackedWeights& up,
                                    const StackedWeights& down) const {
  return expert_products(DenseMoe{.gate = gate, .up = up, .down = down});
}

}  // namespace samebits
