#include "ops/deltanet/call.hpp"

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
      ue8m0(op.output.ue8m0),
      gate(op.gate),
      epsilon(op.epsilon) {}

NetCall::NetCall(const GatedDeltaNet& op, float* mixed)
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
  requests.max_drafts = qkv.ring_size.value - kNetReach;
}

}  // namespace samebits::deltanet
