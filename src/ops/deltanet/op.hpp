// Checked calls as twins and kernels see them: their requests, and where their inputs lie.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "core/portable.hpp"
#include "core/variant.hpp"
#include "ops/deltanet/order.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {

// A delta net with a decay for each key channel (KDA): exp(least_log_decay * sigmoid(exp(a_log) * (a +
// dt_bias))). There are as many key heads as value heads. Its `a` is [rows, H * 128] and its dt_bias [H *
// 128], both on 16-byte boundaries, and its history has channel_history_shape().
struct ChannelDeltaNet {
  static constexpr std::string_view kName = "channel_delta_net";
  // It keeps a chunk's decay, and what is divided by it, within the range of f32.
  static constexpr float kLowest = -5;

  GatedDeltaNet net;
  float least_log_decay = -5;  // From kLowest to below 0.
};

inline Dims channel_history_shape(std::int64_t slots, std::int64_t heads, int max_drafts) {
  return conv_history_shape(slots, 4 * heads * kDeltaHeadSize + round_up(heads, 8), 1,
                            max_drafts + kDeltaChunk - 1);
}

}  // namespace samebits

namespace samebits::deltanet {

inline constexpr int kMaxPosition = 1 << 30;

enum class Kind : std::uint8_t { padding, invalid, live };

struct Request {
  Kind kind = Kind::padding;
  int first_row = 0;
  int rows = 0;
  int slot = 0;
  int first = 0;  // The position of its first row.
  // The tokens that its stored matrices have taken in: the whole chunks of those that are settled.
  int stored_before = 0;
  int stored_after = 0;

  [[nodiscard]] SAMEBITS_HD bool is_live() const { return kind == Kind::live; }
  [[nodiscard]] SAMEBITS_HD bool owns(int row) const { return row >= first_row && row < first_row + rows; }
  // These are for a live request.
  [[nodiscard]] SAMEBITS_HD int end() const { return first + rows; }
  [[nodiscard]] SAMEBITS_HD int row_of(int position) const { return position - first + first_row; }
  [[nodiscard]] SAMEBITS_HD int position_of(int row) const { return row - first_row + first; }
};

// The last index below `count` whose start is not past `place`, or else 0. The starts ascend.
template <class Start>
SAMEBITS_HD int last_started(int count, std::int64_t place, const Start& start) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (start(middle) <= place ? low : high) = middle;
  }
  return low;
}

// Of a call that has rows.
struct Requests {
  const int* qo_indptr = nullptr;
  const int* positions = nullptr;
  const int* states = nullptr;
  int count = 0;
  int rows = 0;
  int slots = 0;
  // Null for a convolution alone.
  const int* settled_before = nullptr;
  const int* settled_after = nullptr;
  int max_drafts = 0;
  int unit = kChunk;  // Or kQuad.

  [[nodiscard]] SAMEBITS_HD Request at(int index) const {
    const int first_row = qo_indptr[index];
    const int end_row = qo_indptr[index + 1];
    const int slot = states[index];
    const bool settles = settled_before != nullptr;
    const int before = settles ? settled_before[index] : 0;
    const int after = settles ? settled_after[index] : 0;
    // In decoding request i starts at row i, and this load need not wait for the others.
    int first = positions[index < rows ? index : 0];
    // No early return, which would put those loads behind this test.
    const bool has_rows = first_row >= 0 && first_row < end_row && end_row <= rows;
    if (has_rows && first_row != index) first = positions[first_row];
    const int own_rows = has_rows ? end_row - first_row : 0;
    // Unsigned, so that whatever the arrays hold cannot overflow.
    const auto within_drafts = [this](int settled, unsigned position) {
      return settled >= 0 && position - settled <= static_cast<unsigned>(max_drafts);
    };
    const bool valid = slot < slots && first <= kMaxPosition - own_rows &&
                       (!settles || (before <= after && within_drafts(before, first) &&
                                     within_drafts(after, static_cast<unsigned>(first) + own_rows)));
    const Kind kind = (slot | first | (own_rows - 1)) < 0 ? Kind::padding
                      : valid                             ? Kind::live
                                                          : Kind::invalid;
    return {kind, has_rows ? first_row : 0, own_rows, slot, first, before & -unit, after & -unit};
  }

  [[nodiscard]] SAMEBITS_HD Request owner_of(int row) const {
    if (count == 0) return {};
    // This guess is right in decoding, and for a lone request.
    Request request = at(row < count ? row : count - 1);
    if (!request.owns(row)) request = at(last_started(count, row, [this](int i) { return qo_indptr[i]; }));
    return request.owns(row) ? request : Request{};
  }
};

// An input's rows in this call, and before it in the rings.
struct Inputs {
  Matrix rows;
  HeadRows rings;
  Divisor ring_size;

  // For a position that is not negative.
  [[nodiscard]] SAMEBITS_HD std::byte* kept(int slot, int position) const {
    return rings.row(slot, ring_size.remainder(position));
  }
  // Null stands for zeros.
  [[nodiscard]] SAMEBITS_HD const std::byte* at(const Request& request, int position) const {
    const std::byte* row = position >= request.first ? rows.row(request.row_of(position))
                                                     : kept(request.slot, position < 0 ? 0 : position);
    return position >= 0 && position < request.end() ? row : nullptr;
  }
  // The first position that the call leaves in the ring.
  [[nodiscard]] SAMEBITS_HD int first_kept(const Request& request) const {
    return request.rows > ring_size.value ? request.end() - ring_size.value : request.first;
  }
};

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
  bool gives_only_bf16;  // As `out`, or to the quantizer.
  bool ue8m0;
  NormGate gate;
  float epsilon;
};

struct NetCall {
  // `mixed` is room for what the delta rule hands to the norm: mixed_count() floats.
  NetCall(const GatedDeltaNet& op, float* mixed, int numerics);
  // It has had only one order.
  NetCall(const ChannelDeltaNet& op, float* mixed, int /*numerics*/) : NetCall(op.net, mixed, kChunksSince) {
    least_log_decay = op.least_log_decay;
  }
  static std::int64_t mixed_count(const GatedDeltaNet& op) { return op.z.elements(); }
  static std::int64_t mixed_count(const ChannelDeltaNet& op) { return mixed_count(op.net); }

  [[nodiscard]] SAMEBITS_HD int value_heads() const { return norm.heads.value; }
  [[nodiscard]] SAMEBITS_HD bool by_channel() const { return least_log_decay < 0; }
  [[nodiscard]] Form form() const {
    if (by_channel()) return Form::by_channel;
    return qkv.rows.dtype == DType::bf16 && norm.gives_only_bf16 ? Form::plain : Form::split;
  }
  [[nodiscard]] bool in_quads() const { return requests.unit == kQuad; }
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
  Divisor group;              // The value heads of a key head.
  float least_log_decay = 0;  // Zero: a head has one decay.
};

inline std::int64_t key_heads_of(const GatedDeltaNet& op) {
  return (op.qkv.shape[1] - op.z.shape[1]) / (2 * kSize);
}
inline std::int64_t group_of(const GatedDeltaNet& op) { return op.b.shape[1] / key_heads_of(op); }

void conv_twin(const CausalConv& op);
void norm_twin(const GatedNorm& op);
void net_twin(const GatedDeltaNet& op, int numerics, float least_log_decay = 0);

std::span<const Variant<CausalConv>> conv_kernels();
std::span<const Variant<GatedNorm>> norm_kernels();
std::span<const Variant<GatedDeltaNet>> net_kernels();
std::span<const Variant<ChannelDeltaNet>> channel_net_kernels();

// These fill call.norm.x and update the matrices. A block takes 32 or 64 `columns` of a head, or 64 on wgmma.
void launch_direct(const NetCall& call, int columns, Stream stream);
void launch_staged(const NetCall& call, int columns, std::byte* workspace, Stream stream);
void launch_staged_wgmma(const NetCall& call, std::byte* workspace, Stream stream);
void launch_quads(const NetCall& call, Stream stream);
// Applies the norm, and only now updates the rings, since nothing reads them any more.
void launch_finish(const NetCall& call, bool beside_gemm, Stream stream);

std::size_t staging_bytes(const NetCall& call);

}  // namespace samebits::deltanet
