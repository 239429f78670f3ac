// The contract holds the fused ops to the separate ones. Here are slices of one buffer, and refusals.
#include "samebits/fused.hpp"

#include "ops/attention/rope/op.hpp"
#include "samebits/attention.hpp"
#include "samebits/norm.hpp"
#include "samebits/rope.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

using enum DType;

// `call` is valid, but not after `change`.
template <class Op, class Change>
::testing::AssertionResult refuses_after(Op call, const Change& change, const std::string& words) {
  plan(call);
  change(call);
  return refuses([&] { run(call); }, words);
}

constexpr int kHeads = 6;
constexpr int kKvHeads = 3;
constexpr int kPageSize = 48;

// The buffers: qkv, positions, table, slots, a cache whose pages of keys and of values alternate, two
// weights.
Buffers attention_buffers(DType dtype, std::int64_t head_size) {
  Buffers b;
  b.push_back(random_tensor(dtype, {5, kHeads + 2 * kKvHeads, head_size}, 1));
  b.push_back(from_integers({7, -1, 0, 39, -1}));
  b.push_back(make_rope_table({40, head_size / 2}));
  b.push_back(from_integers({95, -1, 0, 48, -1}));
  b.push_back(poisoned(dtype, {2, 2 * kPageSize, kKvHeads, head_size}));
  b.push_back(random_tensor(dtype, {head_size}, 2));
  b.push_back(random_tensor(dtype, {head_size}, 3));
  return b;
}

RopeCacheWrite attention_call(const Buffers& b) {
  const TensorView qkv = b[0];
  const TensorView cache = b[4];
  return {.q = qkv.slice(1, 0, kHeads),
          .k = qkv.slice(1, kHeads, kKvHeads),
          .v = qkv.slice(1, kHeads + kKvHeads, kKvHeads),
          .positions = b[1],
          .table = b[2],
          .slots = b[3],
          .k_cache = cache.slice(1, 0, kPageSize),
          .v_cache = cache.slice(1, kPageSize, kPageSize),
          .q_norm = b[5].view(),
          .k_norm = b[6].view()};
}

TEST(RopeCacheWrite, EqualsTheSeparateOpsInPlaceButKeepsK) {
  const Buffers fused = attention_buffers(bf16, 64);
  run(attention_call(fused));

  const Buffers separate = attention_buffers(bf16, 64);
  const RopeCacheWrite op = attention_call(separate);
  run(RmsNorm{op.q, separate[5], op.q});
  run(RmsNorm{op.k, separate[6], op.k});
  run(Rope{op.q, op.k, op.positions, op.table, op.q, op.k});
  run(CacheWrite{op.k, op.v, op.slots, op.k_cache, op.v_cache});
  const Buffers before = attention_buffers(bf16, 64);
  const auto flat = [](const TensorView& k) { return k.reshape({k.shape[0], k.shape[1] * k.shape[2]}); };
  copy(flat(attention_call(before).k), flat(op.k));
  EXPECT_TRUE(same_bits(fused[0], separate[0]));
  EXPECT_TRUE(same_bits(fused[4], separate[4]));
}

TEST(RopeCacheWriteGpu, VariantsMatchTwinOnSlicesOfOneBuffer) {
  SKIP_WITHOUT_GPU();
  std::set<std::string_view> ran;
  for (const DType dtype : {bf16, f16}) {
    for (const std::int64_t head_size : {64, 128, 256}) {
      const Buffers b = attention_buffers(dtype, head_size);
      expect_kernels_match_twin({b[0], b[1], b[2], b[3], b[4], b[5], b[6]}, attention_call, ran);
    }
  }
  EXPECT_EQ(ran.size(), rope_cache_write_kernels().size());
}

// The kernel guesses a position before the kernel ahead of it has ended. Here that one writes the positions:
// as f32 they are subnormal, and it copies them exactly.
TEST(RopeCacheWriteGpu, TakesPositionsThatTheKernelBeforeWrites) {
  SKIP_WITHOUT_GPU();
  constexpr std::int64_t kValues = 1 << 23;
  Buffers expected = attention_buffers(bf16, 128);
  const std::vector<std::int32_t> positions{3, 39, 40, 0, 11};
  expected[1] = from_integers(positions);
  Buffers got;
  for (const Tensor& buffer : expected) got.push_back(on_gpu(buffer));
  run(attention_call(expected));

  std::vector<std::int32_t> padded(kValues);
  std::ranges::copy(positions, padded.end() - std::ssize(positions));
  const Tensor source = on_gpu(TensorView::packed(padded.data(), f32, {kValues / 1024, 1, 1024}));
  const Tensor target = poisoned(f32, source.view().shape, Device::cuda());
  const Tensor no_rotation = poisoned(i32, {kValues / 1024}, Device::cuda());
  const TensorView no_keys = target.view().slice(1, 0, 0);
  RopeCacheWrite op = attention_call(got);
  op.positions.data = target.as<std::int32_t>() + kValues - positions.size();
  run(Rope{source, no_keys, no_rotation, op.table, target, no_keys});
  run_now(op);
  EXPECT_TRUE(same_bits(got[0], expected[0]));
  EXPECT_TRUE(same_bits(got[4], expected[4]));
}

TEST(RopeCacheWrite, RefusalsNameTheArgument) {
  const Buffers b = attention_buffers(bf16, 64);
  const RopeCacheWrite call = attention_call(b);
  const Tensor wide(f32, {4, 66});
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.q.dtype = f16; }, "q must be bf16"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.q = op.q.slice(0, 0, 4); }, "q must have shape [5, 6, 64]"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.k = op.q.slice(1, 3, 3); }, "q must not overlap k"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.q.strides[1] = 0; }, "rows that do not overlap"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.v_cache = op.k_cache; }, "k_cache must not overlap v_cache"));
  EXPECT_TRUE(refuses_after(
      call, [&](auto& op) { op.table = wide; }, "at most the head size 64"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.positions.shape[0] = 4; }, "positions must have shape [5]"));
  EXPECT_TRUE(refuses_after(
      call, [&](auto& op) { op.k_norm = wide.view(); }, "k_norm must have shape [64]"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.q_norm->data = op.q.data; }, "q_norm must not overlap q"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.epsilon = -1; }, "epsilon"));
}

TEST(RmsNormQuantize, RefusalsNameTheArgument) {
  const Tensor x(f32, {2, 3, 136});
  const Tensor half(f16, {2, 3, 136});
  const Tensor weight(bf16, {136});
  const Tensor q(e4m3, {2, 3, 136});
  const Tensor scale(f32, {2, 3, 2});
  const Tensor wide(f32, {1, 16385});
  const RmsNormQuantize call{.x = x, .weight = weight, .q = q, .scale = scale, .delta = half.view()};
  EXPECT_TRUE(refuses_after(
      call, [&](auto& op) { op.x = half; }, "x must be f32 to take a delta"));
  EXPECT_TRUE(refuses_after(
      call, [&](auto& op) { op.x = wide; }, "limit of 16384"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.delta = op.x; }, "x must not overlap delta"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.weight.shape[0] = 8; }, "weight must have shape [136]"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.normed_dtype = f32; }, "normed_dtype must be bf16 or f16"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.out = op.delta; }, "out must be bf16, not f16"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.scale.shape[2] = 1; }, "scale must have shape [2, 3, 2]"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.epsilon = kNan; }, "epsilon"));
}

TEST(SwiGluQuantize, RefusalsNameTheArgument) {
  const Tensor both(bf16, {3, 272});
  const Tensor q(e4m3, {3, 136});
  const Tensor scale(f32, {3, 2});
  const SwiGluQuantize call{both.view().slice(1, 0, 136), both.view().slice(1, 136, 136), q, scale};
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.gate.dtype = f32; }, "gate must be bf16 or f16"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.up.dtype = f16; }, "up must be bf16"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.q.dtype = u8; }, "q must be e4m3"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.q.data = op.gate.data; }, "q must not overlap gate"));
  EXPECT_TRUE(refuses_after(
      call, [](auto& op) { op.activation.limit = 0; }, "its limit positive"));
}

}  // namespace
}  // namespace samebits::testing
