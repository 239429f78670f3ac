#include "samebits/output_gate.hpp"

#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

using enum DType;

OutputGate in_place(const Buffers& buffers) {
  return {buffers[0], buffers[1].view().slice(2, 64, 64), buffers[0]};
}

TEST(OutputGate, WorksInPlace) {
  Buffers buffers;
  buffers.push_back(random_tensor(bf16, {5, 3, 64}, 1));
  buffers.push_back(random_tensor(bf16, {5, 3, 128}, 2));
  const OutputGate op = in_place(buffers);
  const Tensor apart = poisoned(bf16, op.out.shape);
  run(OutputGate{op.attended, op.gate, apart});
  run(op);
  EXPECT_TRUE(same_bits(op.out, apart));
}

TEST(OutputGateGpu, WorksInPlace) {
  SKIP_WITHOUT_GPU();
  std::set<std::string_view> ran;
  expect_kernels_match_twin({random_tensor(bf16, {5, 3, 64}, 1), random_tensor(bf16, {5, 3, 128}, 2)},
                            in_place, ran);
  EXPECT_FALSE(ran.empty());
}

TEST(OutputGateGpu, HasTheTwinsSigmoidForEveryGate) {
  SKIP_WITHOUT_GPU();
  for (const DType dtype : {bf16, f16}) {
    const Tensor gate(dtype, {256, 1, 256});
    for (int bits = 0; bits < 1 << 16; ++bits) gate.as<std::uint16_t>()[bits] = bits;
    const Dims& shape = gate.view().shape;
    std::set<std::string_view> ran;
    expect_kernels_match_twin(
        {from_values(dtype, shape, std::vector<float>(1 << 16, 1)), gate, poisoned(f32, shape)},
        [](const Buffers& b) {
          return OutputGate{b[0], b[1], b[2]};
        },
        ran);
    EXPECT_FALSE(ran.empty());
  }
}

TEST(OutputGate, RefusesBadArguments) {
  const Tensor odd(bf16, {2, 2, 12});
  const Tensor heads(bf16, {2, 2, 8});
  const Tensor gate(bf16, {2, 2, 8});
  EXPECT_TRUE(refuses([&] { run(OutputGate{odd, odd, odd}); }, "a multiple of 8, not 12"));
  EXPECT_TRUE(refuses(
      [&] {
        run(OutputGate{heads, odd.view().slice(2, 0, 8), heads});
      },
      "aligned to 16 bytes"));
  EXPECT_TRUE(refuses([&] { run(OutputGate{heads, gate, gate}); }, "out must not overlap gate"));
  EXPECT_TRUE(refuses(
      [&] {
        run(OutputGateQuantize{heads, gate, Tensor(e4m3, {2, 8}), Tensor(f32, {2, 1})});
      },
      "q must have shape [2, 16]"));
}

}  // namespace
}  // namespace samebits::testing
