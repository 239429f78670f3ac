#include "formats/mxfp4.hpp"

#include <array>

#include "core/check.hpp"
#include "ops/moe/mxfp4/op.hpp"

namespace samebits {

bool Mxfp4Format::holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  return checkpoint.holds(spec.weight_name()) && checkpoint.peek(spec.weight_name()).dtype() == DType::u8;
}

StoredMatrix Mxfp4Format::read(CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  const std::string name = spec.weight_name();
  if (spec.stacked > 0 || name.find(".experts.") == std::string::npos)
    refuse("tensor {} is MXFP4, which is supported only for routed experts that are stored one by one", name);
  if (spec.inputs % kMxfp4Block != 0)
    refuse("tensor {} is MXFP4, but its {} inputs are no multiple of {}", name, spec.inputs, kMxfp4Block);
  const Dims blocks{spec.outputs, spec.inputs / kMxfp4Block};
  const std::string scales =
      spec.module + (checkpoint.holds(spec.module + ".scale") ? ".scale" : ".weight_scale");
  return {this,
          spec,
          {{"weight", checkpoint.take(name, {spec.outputs, spec.inputs / 2}, std::array{DType::u8})},
           {"scale",
            checkpoint.take(scales, blocks, std::array{DType::e8m0, DType::u8}).as_bytes().reshape(blocks)}}};
}

StoredMatrix Mxfp4Format::read_update(Update& /*update*/, const std::string& name,
                                      const Dims& /*shape*/) const {
  refuse("tensor {} belongs to an MXFP4 module, which cannot be replaced in place", name);
}

Rows Mxfp4Format::allocate(Storage& storage, const Dims& shape) const {
  return {storage.packed(DType::u8, with_last(shape, shape[-1] / 2)),
          storage.packed(DType::u8, with_last(shape, shape[-1] / kMxfp4Block))};
}

std::vector<Write> Mxfp4Format::writes(const StoredMatrix& source, const Rows& target) const {
  return {{.source = source.parts.at("weight"), .target = target.weight},
          {.source = source.parts.at("scale"), .target = target.scale.value(), .is_main = false}};
}

Product Mxfp4Format::product(const Rows& /*rows*/, const std::optional<TensorView>& /*bias*/) const {
  refuse("MXFP4 is supported only for routed experts");
}

ExpertProducts Mxfp4Format::experts(const StackedWeights& gate, const StackedWeights& up,
                                    const StackedWeights& down) const {
  const auto packed = [](const StackedWeights& stack) {
    return Mxfp4Weights{stack.weight, stack.scale.value()};
  };
  return expert_products(Mxfp4Moe{.gate = packed(gate), .up = packed(up), .down = packed(down)});
}

}  // namespace samebits
