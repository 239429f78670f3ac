// The delta rule of numerics version 1. Block (x, y, z) keeps 32 columns of head y of request z in registers,
// and convolves what they need itself. Eight lanes, four apart, share a column, and each holds two of its
// chains. For each quad:
//
//   warps 0-3: a token's query and key    --+--> all warps: the rule
//   warps 4-7: a token's values and gates --+
//
// Shared memory: the quad's queries and keys, targets and gates.
// Barriers: a __syncthreads() once those are written, and another before the next quad replaces them.
#include "core/carve_out.hpp"
#include "core/launch.cuh"
#include "ops/deltanet/kernels/channels.cuh"
#include "ops/deltanet/quad_order.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::deltanet {
namespace {

constexpr int kThreads = 2 * kQuad * kWarpLanes;
constexpr int kColumnLanes = kChains / 2;
constexpr int kWarpColumns = kWarpLanes / kColumnLanes;
constexpr int kHeadPieces = kSize / 4;  // Of 16 bytes.

__device__ __forceinline__ int lane_in_column() {
  return static_cast<int>(threadIdx.x % kWarpLanes / kWarpColumns);
}
__device__ __forceinline__ int column_in_block() {
  return static_cast<int>(threadIdx.x / kWarpLanes * kWarpColumns + threadIdx.x % kWarpColumns);
}

// A lane's part of 128 values that lie as place_in_quads() says.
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

struct TokenGates {
  float beta;
  float scale;  // The product of the quad's decays so far.
  float gain;
};

// For a whole warp, in which four adjacent lanes take a token of the quad each.
__device__ __forceinline__ TokenGates gates_in_quad(const NetCall& call, const Request& request, int start,
                                                    int head) {
  const auto own = static_cast<int>(threadIdx.x % kQuad);
  const RawGates raw(call, request, start + own, head);
  const float alpha = raw.alpha(call);
  float scale = 1;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const float earlier = __shfl_sync(kAllLanes, alpha, i, kQuad);
    if (i <= own) scale *= earlier;
  }
  const float beta = raw.beta(call);
  return {beta, scale, beta / scale};
}

// The sums of one vector with a lane's column as the quad found it, and with the quad's keys.
struct Sums {
  static_assert(kWarpColumns == kQuad, "the columns of a warp each take one token's key");

  __device__ __forceinline__ Sums(const float4* vector, const Fragment& matrix, const Fragment& own_key) {
    const Fragment fragment = Fragment::at(vector + lane_in_column());
    column = column_sum(matrix.dot(fragment));
    const float own = column_sum(own_key.dot(fragment));
#pragma unroll
    for (int i = 0; i < kQuad; ++i) overlaps[i] = __shfl_sync(kAllLanes, own, i);
  }

  float column;
  float overlaps[kQuad];
};

constexpr int kBlockColumns = kThreads / kColumnLanes;

__global__ void __launch_bounds__(kThreads, 2) recur_by_quads(NetCall call) {
  __shared__ TokenHeads heads[kQuad];
  __shared__ float targets[kQuad][kBlockColumns];
  __shared__ TokenGates gates[kQuad];
  const auto key_of = [&](int token) { return Fragment::at(heads[token].key + lane_in_column()); };

  ptx::allow_next_kernel();
  const int head = static_cast<int>(blockIdx.y);
  const int first_column = static_cast<int>(blockIdx.x) * kBlockColumns;
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const int own_token = static_cast<int>(threadIdx.x / kWarpLanes) % kQuad;
  const bool makes_values = threadIdx.x >= kThreads / 2;
  const bool makes_key = lane >= kChains;
  const int channel =
      makes_values
          ? call.value_of(head) * kSize + first_column + lane * kVecSize % kBlockColumns
          : (makes_key ? call.key_of(head) : call.query_of(head)) * kSize + lane % kChains * kVecSize;
  const int column = column_in_block();
  ptx::wait_for_prior_kernels();

  const Request request = call.requests.at(static_cast<int>(blockIdx.z));
  if (!request.is_live()) return;
  Fragment matrix = settled_fragment(call, request, head, first_column + column);

#pragma unroll 1
  for (int start = request.stored_before; start < request.end(); start += kQuad) {
    const int end = min(request.end() - start, kQuad);
    if (own_token < end) {
      Vec8 x[1];
      ConvWindow<1>(call.qkv, call.conv_weight, request, start + own_token, 1, channel).convolve(x);
      if (makes_values) {
        const TokenGates own = gates_in_quad(call, request, start, head);
        if (lane == own_token) gates[own_token] = own;
        const float gain = __shfl_sync(kAllLanes, own.gain, own_token);
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          if (lane * kVecSize < kBlockColumns) targets[own_token][lane * kVecSize + i] = gain * x[0][i];
        }
      } else {
        heads[own_token].put(x[0], makes_key);
      }
    }
    __syncthreads();

    // Tokens that the request lacks repeat its last.
    const Fragment own_key = key_of(min(lane % kQuad, end - 1));
    float changes[kQuad];
#pragma unroll
    for (int token = 0; token < kQuad; ++token) {
      const int source = min(token, end - 1);
      const Sums known(heads[source].key, matrix, own_key);
      changes[token] = fmaf(-gates[source].beta, caught_up(known.column, known.overlaps, changes, token),
                            targets[source][column]);
      if (token >= end || start + token < request.first) continue;
      const Sums read(heads[token].query, matrix, own_key);
      if (lane_in_column() == 0) {
        call.mixed_head(request.row_of(start + token), head)[first_column + column] =
            caught_up(read.column, read.overlaps, changes, token + 1) * gates[token].scale;
      }
    }
    if (end < kQuad) return;

#pragma unroll
    for (int token = 0; token < kQuad; ++token) matrix.add(key_of(token), changes[token]);
    matrix.multiply(gates[kQuad - 1].scale);
    if (start + kQuad == request.stored_after)
      matrix.store(stored_fragment(call, request.slot, head, first_column + column));
    __syncthreads();
  }
}

}  // namespace

void launch_quads(const NetCall& call, Stream stream) {
  launch_kernel<recur_by_quads>({dim3(kSize / kBlockColumns, call.value_heads(), call.requests.count),
                                 kThreads, kSharedBytesBesideGemm},
                                stream, call);
}

}  // namespace samebits::deltanet
