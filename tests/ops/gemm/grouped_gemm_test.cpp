// The grouped GEMMs against the dense one on the same device, and their refusals.
#include <algorithm>

#include "ops/gemm/problem.hpp"
#include "samebits/fp8_grouped.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

using gemm::member_of;

constexpr std::int64_t kGroups = 3;
constexpr std::int64_t kRoom = 140;
constexpr std::int64_t kColumns = 200;
constexpr std::int64_t kDepth = 400;
constexpr std::array<std::int32_t, kGroups> kCounts{kRoom, 0, 5};

// One set of tensors, which both layouts can describe.
struct Operands {
  explicit Operands(Device on = Device::cpu()) : device(on) {
    std::vector<std::int32_t> ids(kGroups * kRoom, -1);
    for (std::int32_t group = 0; group < kGroups; ++group)
      std::fill_n(ids.begin() + group * kRoom, kCounts[group], group);
    group_ids = Tensor::copy_of(from_integers(ids), device);
  }

  [[nodiscard]] Tensor random(DType dtype, const Dims& shape, int seed) const {
    return Tensor::copy_of(random_tensor(dtype, shape, seed), device);
  }
  [[nodiscard]] Fp8MaskedGemm masked() const { return {a, a_scale, b, b_scale, counts, out}; }
  [[nodiscard]] Fp8GroupedGemm contiguous() const {
    const auto flat = [](const TensorView& view) { return view.reshape({kGroups * kRoom, view.shape[2]}); };
    return {flat(a), flat(a_scale), b, b_scale, group_ids, flat(out)};
  }

  Device device;
  Tensor a = random(DType::e4m3, {kGroups, kRoom, kDepth}, 1);
  Tensor a_scale = random(DType::f32, {kGroups, kRoom, fp8_blocks(kDepth)}, 2);
  Tensor b = random(DType::e4m3, {kGroups, kColumns, kDepth}, 3);
  Tensor b_scale = random(DType::f32, {kGroups, fp8_blocks(kColumns), fp8_blocks(kDepth)}, 4);
  Tensor counts = Tensor::copy_of(from_integers({kCounts.begin(), kCounts.end()}), device);
  Tensor group_ids;
  Tensor out = poisoned(DType::f32, {kGroups, kRoom, kColumns}, device);
};

void expect_rows_of_dense_gemm(Device device) {
  const Operands in(device);
  const Tensor expected = poisoned(DType::f32, in.out.view().shape, device);
  for (std::int64_t group = 0; group < kGroups; ++group) {
    const auto rows = [&](const TensorView& view) {
      return member_of(view, group).slice(0, 0, kCounts[group]);
    };
    run_now(Fp8Gemm{rows(in.a), rows(in.a_scale), member_of(in.b, group), member_of(in.b_scale, group),
                    rows(expected)});
  }
  const auto expect_of = [&](const auto& op) {
    for (const std::string_view variant : variants(op)) {
      fill_bytes(in.out, contract::kPoison);
      run_now(op, {.variant = variant});
      EXPECT_TRUE(same_bits(in.out, expected)) << op.kName << " " << variant;
    }
  };
  expect_of(in.contiguous());
  expect_of(in.masked());
}

TEST(GroupedGemmTwin, RowsEqualTheDenseGemmsAndTheRestIsUnwritten) {
  expect_rows_of_dense_gemm(Device::cpu());
}

TEST(GroupedGemmGpu, RowsEqualTheDenseGemmsAndTheRestIsUnwritten) {
  SKIP_WITHOUT_GPU();
  expect_rows_of_dense_gemm(Device::cuda());
}

TEST(GroupedGemmRefusals, NameTheArgument) {
  const Operands in;
  const auto refused = [&](void (*change)(Fp8GroupedGemm&), const std::string& words) {
    Fp8GroupedGemm op = in.contiguous();
    change(op);
    return refuses([&] { run(op); }, words);
  };
  using Op = Fp8GroupedGemm;
  EXPECT_TRUE(refused([](Op& op) { op.b = member_of(op.b, 0); }, "b must have rank 3"));
  EXPECT_TRUE(refused([](Op& op) { op.b.shape[0] = 0; }, "b must have 1 to 1073741824 groups, not 0"));
  EXPECT_TRUE(refused([](Op& op) { op.b.shape[2] = 384; }, "a has K = 400, but b has K = 384"));
  EXPECT_TRUE(refused([](Op& op) { op.b_scale.shape[0] = 2; }, "b_scale must have shape [3, 2, 4]"));
  EXPECT_TRUE(refused([](Op& op) { op.group_ids.shape[0] = kGroups; }, "group_ids must have shape [420]"));
  EXPECT_TRUE(refused([](Op& op) { op.group_ids.dtype = DType::i64; }, "group_ids must be i32"));
  EXPECT_TRUE(refused([](Op& op) { op.group_ids.data = op.out.data; }, "group_ids must not overlap out"));
  EXPECT_TRUE(refused(
      [](Op& op) {
        op.a.device = op.b.device = Device::cuda();
        op.a.strides[0] += 4;
      },
      "a must have rows aligned to 16 bytes"));
}

TEST(GroupedGemmRefusals, AMaskedCallHasACountForEachGroup) {
  const Operands in;
  Fp8MaskedGemm op = in.masked();
  op.expected_rows = -1;
  EXPECT_TRUE(refuses([&] { run(op); }, "expected_rows must not be negative"));
  op.counts.shape[0] = 2;
  EXPECT_TRUE(refuses([&] { run(op); }, "counts must have shape [3]"));
  op.b.shape[0] = op.b_scale.shape[0] = 2;
  EXPECT_TRUE(refuses([&] { run(op); }, "a has 3 groups, but b has 2"));
}

}  // namespace
}  // namespace samebits::testing
