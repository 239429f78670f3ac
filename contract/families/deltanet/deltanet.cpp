// The gated norm, and the delta net that ends in it. The bounds are those of docs/orders/deltanet.md.
#include "reference/deltanet.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "families/deltanet/recurrent_batch.hpp"
#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "ops/deltanet/op.hpp"
#include "samebits/fp8.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using enum NormGate;
using Values = std::vector<double>;

constexpr std::int64_t kSize = kDeltaHeadSize;
constexpr double kEpsilon = 1e-6;
constexpr double kNormError = 20 * kF32Roundoff;
constexpr double kTokenError = 0x1p-10;
constexpr double kTokenErrorIfSplit = 0x1p-20;
constexpr double kTokenErrorInQuads = 64 * kF32Roundoff;

struct Gating {
  NormGate gate;
  DType out;
  std::optional<DType> quantized_from = std::nullopt;
  bool ue8m0 = false;

  void add_outputs(std::vector<Operand>& operands, std::int64_t rows, std::int64_t heads) const {
    operands.push_back(output("out", out, {rows, heads * kSize}).by_row().spaced(8));
    if (!quantized_from) return;
    operands.push_back(output("q", e4m3, {rows, heads * kSize}).by_row().spaced(16));
    operands.push_back(output("scale", f32, {rows, heads}).by_row().spaced(1));
  }
  [[nodiscard]] GatedOutput bind(const Views& v) const {
    return {v["out"], v.find("q"), v.find("scale"), quantized_from.value_or(bf16), ue8m0};
  }
};

// The kernels divide in another way where a vector has a very large or very small gate.
Operand gate_input(DType dtype, std::int64_t rows, std::int64_t heads) {
  return input("z", dtype, {rows, heads * kSize}, bell(3.0F))
      .with({{0, -0.0F}, {8, 50.0F}, {16, 1e-30F}})
      .by_row()
      .spaced(24);
}

Case norm_case(std::int64_t rows, std::int64_t heads, DType dtype, const Gating& gating) {
  std::vector operands{input("x", dtype, {rows, heads * kSize}).with({{kSize + 5, kNan}}).by_row().spaced(8),
                       gate_input(dtype, rows, heads).with({{2 * kSize + 9, kNan}}),
                       input("weight", dtype, {kSize})};
  gating.add_outputs(operands, rows, heads);
  return {.name = fmt::format("m{}_h{}", rows, heads),
          .operands = operands,
          .bind =
              [gating](const Views& v) {
                return GatedNorm{v["x"], v["z"], v["weight"], gating.bind(v), gating.gate};
              },
          .reference =
              [gating](const Views& v) {
                const Values exact =
                    reference::gated_norm(values_of(v["x"]), values_of(v["z"]), values_of(v["weight"]),
                                          gating.gate == silu, kEpsilon);
                return std::vector<Expectation>{{"out", exact, relative_bound(exact, kNormError)}};
              },
          .small = heads < 8};
}

// The plain quantizer, after a norm that is stored as normed_dtype or else as f32.
template <bool Narrow>
void quantize_apart(GatedNorm op, Session& session) {
  const GatedOutput output = op.output;
  if (!output.q || !output.scale) return session.run(op);
  op.output = {.out = output.out};
  session.run(op);
  op.output.out = session.scratch(Narrow ? output.normed_dtype : f32, op.z.shape);
  session.run(op);
  session.run(Fp8Quantize{*op.output.out, *output.q, *output.scale, output.ue8m0});
}

void use_the_other_gate(GatedNorm op, Session& session) {
  op.gate = op.gate == silu ? sigmoid : silu;
  session.run(op);
}

struct NetShape {
  RecurrentBatch batch;
  std::int64_t key_heads, heads;
  DType dtype;
  Gating gating;
  float least_log_decay = 0;  // Zero: a head has one decay.
  bool in_quads = false;      // As in numerics version 1.

  [[nodiscard]] std::int64_t channels() const { return (2 * key_heads + heads) * kSize; }
  [[nodiscard]] bool by_channel() const { return least_log_decay < 0; }
  [[nodiscard]] double token_error() const {
    const bool all_bf16 = dtype == bf16 && gating.out == bf16 && gating.quantized_from.value_or(bf16) == bf16;
    return by_channel() || all_bf16 ? kTokenError : kTokenErrorIfSplit;
  }
  [[nodiscard]] std::int64_t decays() const { return by_channel() ? heads * kSize : heads; }
};

double length_of(std::span<const double> x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

// Rows of qkv, a and b, as the rings hold them.
Values joined_inputs(const Views& v) {
  const std::array parts{values_of(v["qkv"]), values_of(v["a"]), values_of(v["b"])};
  const std::int64_t rows = v["qkv"].shape[0];
  Values joined;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (const Values& part : parts) {
      const std::int64_t width = std::ssize(part) / rows;
      joined.insert(joined.end(), part.begin() + row * width, part.begin() + (row + 1) * width);
    }
  }
  return joined;
}

class NetReference {
 public:
  NetReference(const Views& v, const NetShape& shape)
      : shape_(shape),
        inputs_(shape.batch, joined_inputs(v), v["history"]),
        z_(values_of(v["z"])),
        conv_weight_(values_of(v["conv_weight"])),
        a_log_(values_of(v["a_log"])),
        dt_bias_(values_of(v["dt_bias"])),
        norm_weight_(values_of(v["norm_weight"])),
        out_{"out", Values(z_.size()), Values(z_.size())},
        matrices_{"matrices", values_of(v["matrices"]), Values(v["matrices"].elements())} {}

  std::vector<Expectation> expectations() {
    for (int index = 0; index < shape_.batch.requests; ++index) {
      const RecurrentBatch::Request request = shape_.batch.request(0, index);
      const std::int64_t each = std::ssize(z_) / shape_.batch.requests;
      if (request.is_invalid) std::fill_n(&out_.exact[index * each], each, kNan);
      if (request.is_invalid || request.is_padding) continue;
      std::vector<Values> convolved;
      for (int position = in_matrix(request.settled_before);
           position < request.first + shape_.batch.rows_each; ++position) {
        convolved.push_back(
            reference::causal_taps([&](int n) { return inputs_.at(index, position - n); }, conv_weight_, 1));
        for (double& value : convolved.back()) value *= reference::logistic(value);
      }
      for (std::int64_t head = 0; head < shape_.heads; ++head) take_head(index, head, convolved);
    }
    return {out_, matrices_, inputs_.history_after()};
  }

 private:
  // For each key channel.
  [[nodiscard]] Values alphas(int index, std::int64_t head, int position) const {
    const Values row = inputs_.at(index, position);
    const double* a = &row[shape_.channels()];
    Values all(kSize, reference::delta_decay(a[head], a_log_[head], dt_bias_[head]));
    for (std::int64_t i = 0; i < kSize && shape_.by_channel(); ++i)
      all[i] = reference::channel_decay(a[head * kSize + i], a_log_[head], dt_bias_[head * kSize + i],
                                        shape_.least_log_decay);
    return all;
  }
  // A stored matrix has taken in whole chunks.
  [[nodiscard]] int in_matrix(int settled) const { return settled - settled % (shape_.in_quads ? 4 : 16); }
  // Of element i of a matrix that is laid out by value columns.
  [[nodiscard]] std::int64_t stored(int index, std::int64_t head, std::int64_t i) const {
    const std::int64_t row = i % kSize;
    return (index * shape_.heads + head) * kSize * kSize + i - row +
           (shape_.in_quads ? row / 4 % 2 * 64 + row / 8 * 4 + row % 4
                            : row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2);
  }

  void take_head(int index, std::int64_t head, const std::vector<Values>& convolved) {
    const RecurrentBatch::Request request = shape_.batch.request(0, index);
    const std::int64_t key_head = head * shape_.key_heads / shape_.heads;
    Values matrix(kSize * kSize);
    Values errors(kSize);  // The length of each column's.
    if (in_matrix(request.settled_before) > 0) {
      for (std::int64_t i = 0; i < kSize * kSize; ++i) matrix[i] = matrices_.exact[stored(index, head, i)];
    }
    int position = in_matrix(request.settled_before);
    for (const Values& token : convolved) {
      const auto part = [&](std::int64_t number) { return std::span(token).subspan(number * kSize, kSize); };
      const Values q = reference::with_length(part(key_head), 1 / std::sqrt(kSize));
      const Values k = reference::with_length(part(shape_.key_heads + key_head), 1);
      const auto v = part(2 * shape_.key_heads + head);
      const Values decays = alphas(index, head, position);
      const double decay = std::ranges::max(decays);
      const double beta =
          reference::logistic(inputs_.at(index, position)[shape_.channels() + shape_.decays() + head]);
      Values mixed(kSize);
      for (std::int64_t j = 0; j < kSize; ++j) {
        const auto column = std::span(matrix).subspan(j * kSize, kSize);
        const double size = length_of(column) + std::abs(v[j]);
        errors[j] = shape_.in_quads ? decay * errors[j] + kTokenErrorInQuads * (size + 1)
                                    : std::hypot(decay * errors[j], shape_.token_error() * size + 0x1p-20);
        mixed[j] = reference::delta_rule(column, q, k, v[j], decays, beta);
      }
      if (position >= request.first) {
        const std::int64_t row = std::int64_t{index} * shape_.batch.rows_each + position - request.first;
        expect_output((row * shape_.heads + head) * kSize, mixed, errors);
      }
      if (++position != in_matrix(request.settled_after)) continue;
      for (std::int64_t i = 0; i < kSize * kSize; ++i) {
        matrices_.exact[stored(index, head, i)] = matrix[i];
        matrices_.bound[stored(index, head, i)] = 2 * errors[i / kSize];
      }
    }
  }

  void expect_output(std::int64_t first, const Values& mixed, const Values& errors) {
    const bool is_silu = shape_.gating.gate == silu;
    const auto z = std::span(z_).subspan(first, kSize);
    std::ranges::copy(reference::gated_norm(mixed, z, norm_weight_, is_silu, kEpsilon), &out_.exact[first]);
    // The query's length, and the mean, each divide by the root of the size.
    const double length = std::hypot(length_of(mixed), std::sqrt(kSize * kEpsilon));
    const double share = kNormError + length_of(errors) / std::sqrt(kSize) / length;
    for (std::int64_t j = 0; j < kSize; ++j) {
      const double factor = norm_weight_[j] * reference::norm_gate(z[j], is_silu) / length;
      out_.bound[first + j] = std::abs(factor) * errors[j] + std::abs(out_.exact[first + j]) * share;
    }
  }

  NetShape shape_;
  RecurrentInputs inputs_;
  Values z_, conv_weight_, a_log_, dt_bias_, norm_weight_;
  Expectation out_, matrices_;
};

Case net_case(const NetShape& shape) {
  const RecurrentBatch& batch = shape.batch;
  const std::int64_t rows = batch.rows();
  const DType other = shape.dtype == bf16 ? f32 : bf16;
  const Operand a = input("a", shape.dtype, {rows, shape.decays()}).by_row();
  Dims history = shape.by_channel()
                     ? channel_history_shape(batch.requests, shape.heads, batch.max_drafts)
                     : delta_history_shape(batch.requests, shape.key_heads, shape.heads, batch.max_drafts);
  if (shape.in_quads) history[1] -= kDeltaChunk - kDeltaQuad;
  std::vector<Operand> operands = batch.descriptions(true);
  operands.insert(
      operands.end(),
      {input("qkv", shape.dtype, {rows, shape.channels()}).by_row().spaced(8),
       gate_input(shape.dtype, rows, shape.heads), shape.by_channel() ? a.spaced(8) : a.spaced(3, 1),
       input("b", shape.dtype, {rows, shape.heads}, bell(2.0F)).by_row().spaced(1),
       input("conv_weight", shape.dtype, {shape.channels(), kConvTaps}, bell(0.5F)),
       // The first head forgets slowly, and the second often at once.
       input("a_log", other, {shape.heads}, bell(1.5F, -1.0F)).with({{0, -4.0F}, {1, 3.0F}}),
       input("dt_bias", shape.dtype, {shape.decays()}), input("norm_weight", other, {kSize}),
       state("matrices", f32, delta_matrices_shape(batch.requests, shape.heads), bell(0.1F))
           .by_row(0, batch.rows_each)
           .spaced(4),
       state("history", shape.dtype, history).by_row(0, batch.rows_each).spaced(8)});
  shape.gating.add_outputs(operands, rows, shape.heads);
  return {
      .name = fmt::format("b{}_q{}_k{}_v{}", batch.requests, batch.rows_each, shape.key_heads, shape.heads),
      .operands = operands,
      .bind =
          [gating = shape.gating](const Views& v) {
            return GatedDeltaNet{v["qkv"],           v["z"],         v["a"],       v["b"],
                                 v["conv_weight"],   v["a_log"],     v["dt_bias"], v["norm_weight"],
                                 v["qo_indptr"],     v["positions"], v["states"],  v["settled_before"],
                                 v["settled_after"], v["matrices"],  v["history"], gating.bind(v),
                                 gating.gate};
          },
      .reference = [shape](const Views& v) { return NetReference(v, shape).expectations(); },
      .small = rows * shape.heads < 400};
}

Case channel_case(const NetShape& shape) {
  Case result = net_case(shape);
  result.bind = [bind = result.bind, least = shape.least_log_decay](const Views& v) {
    return ChannelDeltaNet{bind(v).as<GatedDeltaNet>(), least};
  };
  return result;
}

void halve_the_bound(ChannelDeltaNet op, Session& session) {
  op.least_log_decay /= 2;
  session.run(op);
}

void swap_a_and_b(GatedDeltaNet op, Session& session) {
  std::swap(op.a, op.b);
  session.run(op);
}

template <class Op>
void take_tokens_twice(Op op, Session& session) {
  session.run(op);
  session.run(op);
}

void bake_the_settled_count(GatedDeltaNet op, Session& session) {
  op.settled_after = session.snapshot(op.settled_after);
  session.run(op);
}

}  // namespace

Spec gated_norm_spec() {
  const char* quantized = "m19_h3";
  return {GatedNorm::kName,
          {norm_case(19, 3, f32, {silu, f32, bf16}), norm_case(7, 5, f16, {sigmoid, f16, f16, true}),
           norm_case(33, 48, bf16, {sigmoid, f32}), norm_case(4, 32, bf16, {silu, bf16, bf16})},
          {{"the other gate", Gate::accuracy, quantized, use_the_other_gate},
           {"a norm that is quantized without narrowing", Gate::bits, quantized, quantize_apart<false>}},
          {{"the norm, then the quantizer", "", quantize_apart<true>}}};
}

Spec channel_delta_net_spec() {
  const char* drafts = "b7_q6_k2_v2";
  return {.op = ChannelDeltaNet::kName,
          .cases = {channel_case({{7, 6, 5}, 2, 2, f32, {sigmoid, f32}, -5}),
                    channel_case({{9, 1, 16}, 3, 3, f16, {silu, f32, f16, true}, ChannelDeltaNet::kLowest}),
                    channel_case({{2, 70, 3}, 2, 2, bf16, {sigmoid, bf16}, -0.5F})},
          .faults = {{"half the bound on the decay", Gate::accuracy, drafts, halve_the_bound},
                     {"a state updated before it is read", Gate::bits, drafts,
                      take_tokens_twice<ChannelDeltaNet>}},
          .products = Products::sixteen_bit,
          .since = deltanet::kChunksSince};
}

Spec gated_delta_net_spec() {
  const char* drafts = "b7_q6_k1_v3";
  Spec spec{
      .op = GatedDeltaNet::kName,
      .faults = {{"a and b swapped", Gate::accuracy, drafts, swap_a_and_b},
                 {"a state updated before it is read", Gate::bits, drafts, take_tokens_twice<GatedDeltaNet>},
                 {"settled_after baked into the graph", Gate::graphs, drafts, bake_the_settled_count}},
      .products = Products::sixteen_bit,
      .since = deltanet::kChunksSince,
      .had_earlier_order = true};
  for (NetShape shape :
       {NetShape{{7, 6, 5}, 1, 3, f32, {silu, f32}},
        NetShape{{9, 1, 16}, 2, 2, f16, {sigmoid, f32, f16, true}},
        // More chunks than the staged kernel has stages, and more heads to a key than its
        // first launch has warps.
        NetShape{{2, 139, 3}, 1, 6, bf16, {sigmoid, f32}}, NetShape{{1, 101, 2}, 1, 2, f16, {silu, f32}},
        // Qwen3.5-35B-A3B and Qwen3.8-Flash-Next.
        NetShape{{2, 1, 0}, 16, 32, bf16, {silu, bf16, bf16}},
        NetShape{{1, 21, 4}, 16, 48, bf16, {sigmoid, f32}}}) {
    spec.cases.push_back(net_case(shape));
    shape.in_quads = true;
    spec.earlier_cases.push_back(net_case(shape));
  }
  // Operands that are not split, through many chunks.
  spec.cases.push_back(net_case({{2, 141, 3}, 1, 6, bf16, {silu, bf16}}));
  return spec;
}

}  // namespace samebits::contract
