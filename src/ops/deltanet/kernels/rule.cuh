// The delta rule on registers. Eight lanes, four apart, share a value column, and each holds two of its
// chains. Adjacent lanes then read the same key from shared memory, which serves them together.
#pragma once

#include "ops/deltanet/kernels/channels.cuh"

namespace samebits::deltanet {

inline constexpr int kColumnLanes = kChains / 2;
inline constexpr int kWarpColumns = kWarpLanes / kColumnLanes;
inline constexpr int kHeadPieces = kSize / 4;  // Of 16 bytes.

__device__ __forceinline__ int lane_in_column() {
  return static_cast<int>(threadIdx.x % kWarpLanes / kWarpColumns);
}
__device__ __forceinline__ int column_in_block() {
  return static_cast<int>(threadIdx.x / kWarpLanes * kWarpColumns + threadIdx.x % kWarpColumns);
}

// A lane's part of 128 values that lie as stored_place() says.
struct Fragment {
  static constexpr int kValues = kSize / kColumnLanes;

  float values[kValues];

  // `own` is the first of the lane's pieces.
  static __device__ __forceinline__ Fragment at(const float4* own) {
    const float4 a = own[0];
    const float4 b = own[kColumnLanes];
    const float4 c = own[2 * kColumnLanes];
    const float4 d = own[3 * kColumnLanes];
    return {{a.x, a.y, a.z, a.w, c.x, c.y, c.z, c.w, b.x, b.y, b.z, b.w, d.x, d.y, d.z, d.w}};
  }
  __device__ __forceinline__ void store(float4* own) const {
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const float* four = &values[piece % 2 * kChainTerms + piece / 2 * 4];
      own[piece * kColumnLanes] = {narrow<float>(four[0]), narrow<float>(four[1]), narrow<float>(four[2]),
                                   narrow<float>(four[3])};
    }
  }

  // The lane's two chains, and the first level of the tree.
  [[nodiscard]] __device__ __forceinline__ float dot(const Fragment& other) const {
    float low = values[0] * other.values[0];
    float high = values[kChainTerms] * other.values[kChainTerms];
#pragma unroll
    for (int i = 1; i < kChainTerms; ++i) {
      low = fmaf(values[i], other.values[i], low);
      high = fmaf(values[kChainTerms + i], other.values[kChainTerms + i], high);
    }
    return low + high;
  }
  __device__ __forceinline__ void add(const Fragment& key, float change) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = fmaf(key.values[i], change, values[i]);
  }
  __device__ __forceinline__ void multiply(float scale) {
#pragma unroll
    for (float& value : values) value *= scale;
  }

  __device__ __forceinline__ void multiply(const Fragment& scales) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= scales.values[i];
  }
};

// The other levels of the tree.
__device__ __forceinline__ float column_sum(float part) {
#pragma unroll
  for (int half = kColumnLanes / 2; half > 0; half /= 2)
    part += __shfl_xor_sync(kAllLanes, part, half * kWarpColumns);
  return part;
}

__device__ __forceinline__ float4* stored_fragment(const NetCall& call, int slot, int head, int column) {
  return reinterpret_cast<float4*>(call.stored_column(slot, head, column)) + lane_in_column();
}

__device__ __forceinline__ Fragment settled_fragment(const NetCall& call, const Request& request, int head,
                                                     int column) {
  return request.stored_before > 0 ? Fragment::at(stored_fragment(call, request.slot, head, column))
                                   : Fragment{};
}

// For a whole warp, each half of which holds a head.
__device__ __forceinline__ void give_length(Vec8& x, bool is_key) {
  const float factor = length_factor(sum_of_squares(x), is_key ? kKeyLength : kQueryLength);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) x[i] *= factor;
}

// From 16 adjacent lanes, ready for Fragment::at().
__device__ __forceinline__ void put_head(float4* head, const Vec8& x) {
  float4* own = head + threadIdx.x % kChains;
  own[0] = {x[0], x[1], x[2], x[3]};
  own[kChains] = {x[4], x[5], x[6], x[7]};
}

// A token's query and key, ready for Fragment::at().
struct TokenHeads {
  float4 query[kHeadPieces];
  float4 key[kHeadPieces];

  // For a whole warp, each half of which holds a head. Gives x its length first.
  __device__ __forceinline__ void put(Vec8& x, bool is_key) {
    give_length(x, is_key);
    put_head(is_key ? key : query, x);
  }
};

// Where each channel has its own decay: their product since the quad's start, for a thread's channels of a
// head.
class ChannelDecay {
 public:
  __device__ __forceinline__ ChannelDecay(const NetCall& call, int head)
      : channel_(head * kSize + static_cast<int>(threadIdx.x) % kChains * kVecSize),
        rate_(elementary::exp(load_float(call.a_log.data, call.a_log.dtype, head))),
        dt_bias_(widen(load_vec(call.dt_bias.data, call.dt_bias.dtype, channel_), call.dt_bias.dtype)) {}

  __device__ __forceinline__ void take(const NetCall& call, const Request& request, int position) {
    const Vec8 a =
        widen(load_vec(call.a.at(request, position), call.a.rows.dtype, channel_), call.a.rows.dtype);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i)
      product_[i] *= channel_decay(a[i], rate_, dt_bias_[i], call.least_log_decay);
  }
  [[nodiscard]] __device__ __forceinline__ const Vec8& product() const { return product_; }

 private:
  int channel_;
  float rate_;
  Vec8 dt_bias_;
  Vec8 product_ = filled_vec(1);
};

// What a quad then adds to its TokenHeads.
struct ChannelHeads {
  float4 undecayed_keys[kQuad][kHeadPieces];
  float4 decays[kHeadPieces];  // Over the whole quad.

  // As TokenHeads::put(), with the quad's decay up to `token` moved into x. Returns x divided by that
  // instead.
  __device__ __forceinline__ Vec8 put(int token, const Vec8& scale, TokenHeads& heads, Vec8& x, bool is_key) {
    give_length(x, is_key);
    Vec8 undecayed;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      undecayed[i] = x[i] / scale[i];
      x[i] *= scale[i];
    }
    put_head(is_key ? heads.key : heads.query, x);
    if (is_key) put_head(undecayed_keys[token], undecayed);
    if (is_key && ends_quad(token)) put_head(decays, scale);
    return undecayed;
  }
};

struct TokenGates {
  float beta;
  float scale;  // The product of the quad's decays so far.
  float gain;
};

// Four adjacent lanes take a token of the quad each. Making one only starts its loads.
class QuadGates {
 public:
  __device__ __forceinline__ QuadGates(const NetCall& call, const Request& request, int quad_start, int head)
      : a_(load(call.a.at(request, quad_start + token()), call.a.rows.dtype, head)),
        b_(load(call.b.at(request, quad_start + token()), call.b.rows.dtype, head)),
        a_log_(load(call.a_log.data, call.a_log.dtype, head)),
        dt_bias_(load(call.dt_bias.data, call.dt_bias.dtype, head)) {}

  // Where the decays are in the queries and keys.
  [[nodiscard]] __device__ __forceinline__ TokenGates without_decay(const NetCall& call) const {
    const float beta = elementary::sigmoid(value(b_, call.b.rows.dtype));
    return {beta, 1.0F, beta};
  }

  // For a whole warp.
  [[nodiscard]] __device__ __forceinline__ TokenGates own(const NetCall& call) const {
    const float alpha = decay(value(a_, call.a.rows.dtype), value(a_log_, call.a_log.dtype),
                              value(dt_bias_, call.dt_bias.dtype));
    float scale = 1;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const float earlier = __shfl_sync(kAllLanes, alpha, i, kQuad);
      if (i <= token()) scale *= earlier;
    }
    const float beta = elementary::sigmoid(value(b_, call.b.rows.dtype));
    return {beta, scale, beta / scale};
  }

 private:
  static __device__ __forceinline__ int token() { return static_cast<int>(threadIdx.x % kQuad); }

  static __device__ __forceinline__ std::uint32_t load(const void* row, DType dtype, int index) {
    std::uint32_t bits = 0;
    if (row != nullptr && dtype == DType::f32) bits = static_cast<const std::uint32_t*>(row)[index];
    if (row != nullptr && dtype != DType::f32) bits = static_cast<const std::uint16_t*>(row)[index];
    return bits;
  }
  static __device__ __forceinline__ float value(std::uint32_t bits, DType dtype) {
    return widen(RawVec8{{bits}}, dtype)[0];
  }

  std::uint32_t a_;
  std::uint32_t b_;
  std::uint32_t a_log_;
  std::uint32_t dt_bias_;
};

}  // namespace samebits::deltanet
