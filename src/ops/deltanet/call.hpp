// Checked calls, in a form that twins and kernels share.
#pragma once

#include <cstdint>

#include "ops/deltanet/order.hpp"
#include "ops/deltanet/requests.hpp"

namespace samebits::deltanet {

struct ConvCall {
  explicit ConvCall(const CausalConv& op);

  Requests requests;
  Inputs x;
  Matrix weight;
  Matrix out;
  int dilation;
  bool accumulate;
};

struct NormCall {
  explicit NormCall(const GatedNorm& op);

  Matrix x;
  Matrix z;
  Matrix weight;
  // Those that are not wanted have no data.
  Matrix out;
  Matrix q;
  Matrix scale;
  Divisor heads;
  DType normed_dtype;
  bool ue8m0;
  NormGate gate;
  float epsilon;
};

struct NetCall {
  // `mixed` is room for what the delta rule hands to the norm: mixed_count() floats.
  NetCall(const GatedDeltaNet& op, float* mixed);
  static std::int64_t mixed_count(const GatedDeltaNet& op) { return op.z.elements(); }

  [[nodiscard]] SAMEBITS_HD int value_heads() const { return norm.heads.value; }
  // Among the heads of qkv.
  [[nodiscard]] SAMEBITS_HD int query_of(int value_head) const { return group.divide(value_head); }
  [[nodiscard]] SAMEBITS_HD int key_of(int value_head) const { return key_heads + query_of(value_head); }
  [[nodiscard]] SAMEBITS_HD int value_of(int value_head) const { return 2 * key_heads + value_head; }

  [[nodiscard]] SAMEBITS_HD float* stored_column(int slot, int value_head, int column) const {
    return matrices + slot * slot_stride + (value_head * kSize + column) * kSize;
  }
  [[nodiscard]] SAMEBITS_HD float* mixed_head(int row, int value_head) const {
    return norm.x.row<float>(row) + value_head * kSize;
  }

  Requests requests;
  Inputs qkv;
  Inputs a;
  Inputs b;
  Matrix conv_weight;
  Matrix a_log;
  Matrix dt_bias;
  NormCall norm;
  float* matrices;
  std::int64_t slot_stride;
  int key_heads;
  Divisor group;  // The value heads of a key head.
};

inline std::int64_t key_heads_of(const GatedDeltaNet& op) {
  return (op.qkv.shape[1] - op.z.shape[1]) / (2 * kSize);
}
inline std::int64_t group_of(const GatedDeltaNet& op) { return op.a.shape[1] / key_heads_of(op); }

}  // namespace samebits::deltanet
