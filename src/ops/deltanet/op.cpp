// Checks and dispatch of the family's ops.
#include "ops/deltanet/op.hpp"

#include <cmath>

#include "core/dispatch.hpp"
#include "core/kernel_set.hpp"
#include "core/overlap_checker.hpp"
#include "core/power_of_two.hpp"
#include "ops/rowwise/quantize/op.hpp"

namespace samebits::deltanet {
namespace {

template <class Op>
Requests requests_of(const Op& op) {
  return {.qo_indptr = op.qo_indptr.template as<int>(),
          .positions = op.positions.template as<int>(),
          .states = op.states.template as<int>(),
          .count = static_cast<int>(op.states.shape[0]),
          .rows = static_cast<int>(op.positions.shape[0]),
          .slots = static_cast<int>(op.history.shape[0])};
}

// The rings hold `rows` from `column` on.
Inputs inputs_of(const TensorView& rows, const TensorView& history, std::int64_t column) {
  return {as_matrix(rows), as_head_rows(history.slice(2, column, rows.shape[1])),
          Divisor::of(static_cast<int>(history.shape[1]))};
}

Matrix matrix_if_any(const std::optional<TensorView>& view) { return view ? as_matrix(*view) : Matrix{}; }

}  // namespace

ConvCall::ConvCall(const CausalConv& op)
    : requests(requests_of(op)),
      x(inputs_of(op.x, op.history, 0)),
      weight(as_matrix(op.weight)),
      out(as_matrix(op.out)),
      dilation(op.dilation),
      accumulate(op.accumulate) {}

NormCall::NormCall(const GatedNorm& op)
    : x(as_matrix(op.x)),
      z(as_matrix(op.z)),
      weight(as_matrix(op.weight)),
      out(matrix_if_any(op.output.out)),
      q(matrix_if_any(op.output.q)),
      scale(matrix_if_any(op.output.scale)),
      heads(Divisor::of(static_cast<int>(op.z.shape[1] / kSize))),
      normed_dtype(op.output.normed_dtype),
      gives_only_bf16((!op.output.out || out.dtype == DType::bf16) &&
                      (!op.output.q || normed_dtype == DType::bf16)),
      ue8m0(op.output.ue8m0),
      gate(op.gate),
      epsilon(op.epsilon) {}

NetCall::NetCall(const GatedDeltaNet& op, float* mixed, int numerics)
    : requests(requests_of(op)),
      qkv(inputs_of(op.qkv, op.history, 0)),
      a(inputs_of(op.a, op.history, op.qkv.shape[1])),
      b(inputs_of(op.b, op.history, op.qkv.shape[1] + op.a.shape[1])),
      conv_weight(as_matrix(op.conv_weight)),
      a_log(as_matrix(op.a_log)),
      dt_bias(as_matrix(op.dt_bias)),
      norm(GatedNorm{TensorView::packed(mixed, DType::f32, op.z.shape, op.z.device), op.z, op.norm_weight,
                     op.output, op.gate, op.epsilon}),
      matrices(op.matrices.as<float>()),
      slot_stride(op.matrices.strides[0]),
      key_heads(static_cast<int>(key_heads_of(op))),
      group(Divisor::of(static_cast<int>(group_of(op)))) {
  requests.settled_before = op.settled_before.as<int>();
  requests.settled_after = op.settled_after.as<int>();
  requests.unit = numerics >= kChunksSince ? kChunk : kQuad;
  requests.max_drafts = qkv.ring_size.value - net_reach(requests.unit);
  if (requests.max_drafts < 0) {
    refuse("{}: history's rings must hold {} + max_drafts tokens since numerics version {}, not {}",
           GatedDeltaNet::kName, net_reach(kChunk), kChunksSince, qkv.ring_size.value);
  }
}

}  // namespace samebits::deltanet

namespace samebits {
namespace {

using deltanet::kSize;

constexpr int kMaxHeads = 1024;
constexpr int kMaxChannels = 1 << 20;
constexpr int kMaxRequests = 65535;
constexpr int kMaxDilation = 16;

class CallChecker : public OverlapChecker {
 public:
  using OverlapChecker::OverlapChecker;

  Argument rows(std::string_view name, const TensorView& view) {
    return read(name, view).dtype(kFloatTypes).rank(2).matrix().aligned(16);
  }
  Argument weights(std::string_view name, const TensorView& view, const Dims& shape) {
    return read(name, view).dtype(kFloatTypes).shape(shape).packed();
  }
  void conv_weights(std::string_view name, const TensorView& view, std::int64_t channels) {
    weights(name, view, {channels, kConvTaps});
    tensor(name, view.reshape({channels * kConvTaps})).aligned(16);
  }
  Argument indices(std::string_view name, const TensorView& view) {
    return read(name, view).dtype(DType::i32).rank(1).packed();
  }

  // The index arrays, and rings of `width` values that reach `least` to `most` tokens back, plus the drafts.
  template <class Op>
  void batch(const Op& op, const TensorView& input, std::int64_t width, int least, int most) {
    indices("states", op.states);
    require(op.states.shape[0] <= kMaxRequests, "states has {} requests, past the limit of {}",
            op.states.shape[0], kMaxRequests);
    indices("qo_indptr", op.qo_indptr).shape({op.states.shape[0] + 1});
    indices("positions", op.positions).shape({input.shape[0]});
    written("history", op.history).dtype(input.dtype).rank(3).shape(with_last(op.history.shape, width));
    check_head_rows(*this, "history", op.history).aligned(16);
    require(op.history.shape[0] > 0, "history has no slots");
    require(op.history.shape[1] >= least && op.history.shape[1] <= most + kMaxRecurrentDrafts,
            "history's rings must hold {} to {} tokens, not {}", least, most + kMaxRecurrentDrafts,
            op.history.shape[1]);
  }

  // Everything of a gated norm but its input and weight.
  template <class Op>
  void gating(const Op& op) {
    rows("z", op.z);
    const Dims& shape = op.z.shape;
    require(shape[1] > 0 && shape[1] % kSize == 0 && shape[1] <= kMaxHeads * kSize,
            "z must have 1 to {} heads of {}, but has {} columns", kMaxHeads, kSize, shape[1]);
    require(op.z.elements() / kSize <= kMaxExtent, "z has shape {}, past the limit of {} heads in all",
            to_string(shape), kMaxExtent);
    const GatedOutput& output = op.output;
    require(output.out || output.q, "output needs out, or q and scale");
    require(output.q.has_value() == output.scale.has_value(), "output needs both q and scale, or neither");
    if (output.out) written("out", *output.out).dtype(kFloatTypes).shape(shape).matrix().aligned(16);
    if (output.q && output.scale) {
      check_quantized(*this, *output.q, *output.scale, shape);
      tensor("q", *output.q).aligned(16);
      require(output.normed_dtype == DType::bf16 || output.normed_dtype == DType::f16,
              "normed_dtype must be bf16 or f16, not {}", to_string(output.normed_dtype));
    }
    require(op.gate == NormGate::silu || op.gate == NormGate::sigmoid, "gate must be silu or sigmoid");
    require(std::isfinite(op.epsilon) && op.epsilon >= 0, "epsilon must be finite and not negative, not {}",
            op.epsilon);
  }
};

void check_net(CallChecker& check, const GatedDeltaNet& op, bool by_channel) {
  check.gating(op);
  const std::int64_t rows = op.z.shape[0];
  const std::int64_t heads = op.z.shape[1] / kSize;
  check.rows("qkv", op.qkv).shape({rows, op.qkv.shape[1]});
  const std::int64_t key_heads = deltanet::key_heads_of(op);
  check.require(key_heads > 0 && op.qkv.shape[1] == (2 * key_heads + heads) * kSize && heads % key_heads == 0,
                "qkv must have (2 Hk + {0}) * {1} columns, where Hk divides z's {0} heads, not {2}", heads,
                kSize, op.qkv.shape[1]);
  check.require(!by_channel || key_heads == heads, "qkv must have as many key heads as z's {}, not {}", heads,
                key_heads);
  const std::int64_t decays = by_channel ? heads * kSize : heads;
  const std::size_t alignment = by_channel ? 16 : 1;
  check.read("a", op.a).dtype(op.qkv.dtype).shape({rows, decays}).matrix().aligned(alignment);
  check.read("b", op.b).dtype(op.qkv.dtype).shape({rows, heads}).matrix();
  check.conv_weights("conv_weight", op.conv_weight, op.qkv.shape[1]);
  check.weights("a_log", op.a_log, {heads});
  check.weights("dt_bias", op.dt_bias, {decays}).aligned(alignment);
  check.weights("norm_weight", op.norm_weight, {kSize}).aligned(16);

  const Dims history =
      by_channel ? channel_history_shape(1, heads, 0) : delta_history_shape(1, key_heads, heads, 0);
  check.batch(op, op.qkv, history[-1], deltanet::net_reach(by_channel ? deltanet::kChunk : deltanet::kQuad),
              deltanet::net_reach(deltanet::kChunk));
  check.indices("settled_before", op.settled_before).shape(op.states.shape);
  check.indices("settled_after", op.settled_after).shape(op.states.shape);
  const std::int64_t slots = op.history.shape[0];
  check.written("matrices", op.matrices)
      .dtype(DType::f32)
      .shape(delta_matrices_shape(slots, heads))
      .aligned(16);
  const TensorView slot = op.matrices.slice(0, 0, 1);
  check.require(slot.is_packed() && (slots == 1 || op.matrices.strides[0] >= slot.elements()),
                "matrices must be packed slots that do not overlap, but has strides {}",
                to_string(op.matrices.strides));
}

// The direct kernels convolve a whole chunk at once, so staging cannot pay for a shorter request.
std::string_view choose_net(const GatedDeltaNet& op) {
  if (op.z.shape[0] <= deltanet::kChunk * op.states.shape[0]) return "direct_64";
  return is_portable(op.z.device) ? "staged_64" : "staged_wgmma";
}

}  // namespace

template <>
struct OpTraits<CausalConv> {
  static Device check(const CausalConv& op) {
    CallChecker check(CausalConv::kName);
    check.rows("x", op.x);
    const std::int64_t channels = op.x.shape[1];
    check.require(channels > 0 && channels % 8 == 0 && channels <= kMaxChannels,
                  "x must have a positive multiple of 8 channels, up to {}, not {}", kMaxChannels, channels);
    check.require(op.dilation >= 1 && op.dilation <= kMaxDilation, "dilation must be from 1 to {}, not {}",
                  kMaxDilation, op.dilation);
    check.conv_weights("weight", op.weight, channels);
    const int reach = (kConvTaps - 1) * op.dilation;
    check.batch(op, op.x, channels, reach, reach);
    check.written("out", op.out).dtype(kFloatTypes).shape(op.x.shape).matrix().aligned(16);
    return check.finish();
  }
  static bool is_empty(const CausalConv& op) { return op.x.shape[0] == 0; }
  static void twin(const CausalConv& op) { deltanet::conv_twin(op); }
  static auto kernels() { return deltanet::conv_kernels(); }
};

template <>
struct OpTraits<GatedNorm> {
  static Device check(const GatedNorm& op) {
    CallChecker check(GatedNorm::kName);
    check.gating(op);
    check.rows("x", op.x).shape(op.z.shape);
    check.weights("weight", op.weight, {kSize}).aligned(16);
    return check.finish();
  }
  static bool is_empty(const GatedNorm& op) { return op.x.shape[0] == 0; }
  static void twin(const GatedNorm& op) { deltanet::norm_twin(op); }
  static auto kernels() { return deltanet::norm_kernels(); }
};

template <>
struct OpTraits<GatedDeltaNet> {
  static Device check(const GatedDeltaNet& op) {
    CallChecker check(GatedDeltaNet::kName);
    check_net(check, op, false);
    return check.finish();
  }
  static bool is_empty(const GatedDeltaNet& op) { return op.z.shape[0] == 0; }
  static void twin(const GatedDeltaNet& op, int numerics) { deltanet::net_twin(op, numerics); }
  static auto kernels() { return deltanet::net_kernels(); }
  static TuningKey key(const GatedDeltaNet& op) {
    const std::int64_t requests = power_of_two(op.states.shape[0]);
    return {GatedDeltaNet::kName,
            op.z.shape[0],
            {{{"key_heads", deltanet::key_heads_of(op)},
              {"value_heads", op.a.shape[1]},
              {"requests", requests}}}};
  }
  static std::string_view choose(const GatedDeltaNet& op) { return choose_net(op); }
};

template <>
struct OpTraits<ChannelDeltaNet> {
  static Device check(const ChannelDeltaNet& op) {
    CallChecker check(ChannelDeltaNet::kName);
    check_net(check, op.net, true);
    check.require(op.least_log_decay >= ChannelDeltaNet::kLowest && op.least_log_decay < 0,
                  "least_log_decay must be from {} to below 0, not {}", ChannelDeltaNet::kLowest,
                  op.least_log_decay);
    return check.finish();
  }
  static bool is_empty(const ChannelDeltaNet& op) { return op.net.z.shape[0] == 0; }
  static void twin(const ChannelDeltaNet& op) {
    deltanet::net_twin(op.net, deltanet::kChunksSince, op.least_log_decay);
  }
  static auto kernels() { return deltanet::channel_net_kernels(); }
  static TuningKey key(const ChannelDeltaNet& op) {
    return {ChannelDeltaNet::kName,
            op.net.z.shape[0],
            {{{"heads", op.net.b.shape[1]}, {"requests", power_of_two(op.net.states.shape[0])}}}};
  }
  static std::string_view choose(const ChannelDeltaNet& op) { return choose_net(op.net); }
};

SAMEBITS_DEFINE_OP(CausalConv);
SAMEBITS_DEFINE_OP(ChannelDeltaNet);
SAMEBITS_DEFINE_OP(GatedNorm);
SAMEBITS_DEFINE_OP(GatedDeltaNet);

}  // namespace samebits
