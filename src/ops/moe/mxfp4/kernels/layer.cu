// Mxfp4Moe on a GPU: the stacked layers' packing, gather, activation and combine, around its own product.
#include "ops/moe/mxfp4/kernels/product.cuh"

namespace samebits::mxfp4 {
namespace {

// The deep one keeps many codes in flight with few blocks, and the tall one decodes each for many rows.
using Deep = Shape<1, 1, 6>;
using Low = Shape<1, 1, 3>;
using Wide = Shape<1, 2, 2>;
using Short = Shape<2, 1, 3>;
using Tall = Shape<8, 2, 2>;

// The second product's operand and sums take the place of the first's.
class Buffers {
 public:
  Buffers(WorkspaceCursor& workspace, const Mxfp4Moe& op, const moe::Call& call)
      : rows_(call.routes()), dtype_(op.tokens.x.dtype) {
    const moe::Sizes sizes = sizes_of(op);
    values_ = workspace.take<std::byte>(rows_ * std::max(sizes.hidden, sizes.intermediate) * 2);
    sums_ = workspace.take<std::byte>(rows_ * std::max(sizes.hidden, 2 * sizes.intermediate) * 4);
    unused_claims_ = workspace.take<int>(1);
  }

  [[nodiscard]] moe::PackedOperand operand(std::int64_t width) const {
    return {{values_, rows_, width, width * 2, dtype_}, {}, false, unused_claims_};
  }
  [[nodiscard]] Matrix sums(std::int64_t width, int index = 0) const {
    return {sums_ + index * rows_ * width * 4, rows_, width, width * 4};
  }

 private:
  std::int64_t rows_;
  DType dtype_;
  std::byte* values_;
  std::byte* sums_;
  int* unused_claims_;
};

template <class Shape>
void launch_part(const Mxfp4Moe& op, const moe::Call& call, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace.data());
  const moe::Packing packing = moe::Packing::in(workspace, call, Shape::kRows);
  const Buffers buffers(workspace, op, call);
  const auto multiply = [&](const moe::PackedOperand& x, const Projection& first, const Projection& second,
                            int count) {
    launch_product<Shape>({x.values, {first, second}, packing.blocks, packing.block_count},
                          moe::Packing::max_blocks(call, Shape::kRows), count, launch.stream);
  };
  const moe::Sizes sizes = sizes_of(op);
  const moe::PackedOperand x = buffers.operand(sizes.hidden);
  const moe::PackedOperand activated = buffers.operand(sizes.intermediate);
  const Projection gate(op.gate, buffers.sums(sizes.intermediate, 0));
  const Projection up(op.up, buffers.sums(sizes.intermediate, 1));
  const Projection down(op.down, buffers.sums(sizes.hidden));

  moe::launch_packing(call, packing, launch.stream);
  moe::launch_gather(call, packing, x, gate.codes, launch.stream);
  multiply(x, gate, up, 2);
  moe::launch_activation(call, packing, gate.out, up.out, activated, launch.stream);
  multiply(activated, down, down, 1);
  moe::launch_combine(call, packing, down.out, launch.stream);
}

template <class Shape>
void launch_layer(const Mxfp4Moe& op, const Launch& launch) {
  moe::call_of(op.tokens, sizes_of(op)).for_each_part([&](const moe::Call& part) {
    launch_part<Shape>(op, part, launch);
  });
}

std::size_t workspace_bytes(const Mxfp4Moe& op) {
  const moe::Call call = moe::call_of(op.tokens, sizes_of(op));
  WorkspaceCursor workspace;
  moe::Packing::in(workspace, call, Low::kRows);
  const Buffers buffers(workspace, op, call);
  return workspace.bytes();
}

}  // namespace

std::span<const Variant<Mxfp4Moe>> kernels() {
  static constexpr Variant<Mxfp4Moe> kVariants[] = {
      {kShort, launch_layer<Short>, nullptr, workspace_bytes},
      {kTall, launch_layer<Tall>, nullptr, workspace_bytes},
      {"mma_8x64", launch_layer<Low>, nullptr, workspace_bytes},
      {"mma_8x128", launch_layer<Wide>, nullptr, workspace_bytes},
      {"mma_8x64_deep", launch_layer<Deep>, nullptr, workspace_bytes}};
  return kVariants;
}

}  // namespace samebits::mxfp4
