// The delta rule for few rows a request. Block (x, y, z) keeps 32, 64 or 128 columns of head y of request z
// in registers, and convolves what they need itself. For each quad:
//
//   warps 0-3: a token's query and key    --+--> all warps: the rule, with eight lanes to a column
//   warps 4-7: a token's values and gates --+
//
// Shared memory: the quad's queries and keys, targets and gates.
// Barriers: a __syncthreads() once those are written, and another before the next quad replaces them.
#include "core/carve_out.hpp"
#include "core/launch.cuh"
#include "ops/deltanet/kernels/rule.cuh"
#include "ops/deltanet/op.hpp"
#include "ptx/dependent_launch.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::deltanet {
namespace {

// Each token of a quad has one warp for its query and key, and one for its values and gates.
constexpr int kThreads = 2 * kQuad * kWarpLanes;
constexpr int kColumnStep = kThreads / kColumnLanes;  // From one column of a lane to its next.

// Brings weights and state from DRAM while the kernel before still runs. The indices may not be final yet,
// which would only waste the prefetch.
template <int Columns>
__device__ __forceinline__ void prefetch_state(const NetCall& call, int head, int first_column, int channel) {
  const int slot = __ldcg(call.requests.states + blockIdx.z);
  const int settled = __ldcg(call.requests.settled_before + blockIdx.z);
  ptx::prefetch_to_l2(address_of(call.conv_weight.data, call.conv_weight.dtype, channel * kConvTaps));
  ptx::prefetch_to_l2(address_of(call.a_log.data, call.a_log.dtype, head));
  ptx::prefetch_to_l2(address_of(call.dt_bias.data, call.dt_bias.dtype, head));
  if (slot < 0 || slot >= call.requests.slots || settled <= 0) return;
  constexpr int kFloatsEach = Columns * Fragment::kValues;
  ptx::prefetch_to_l2(call.stored_column(slot, head, first_column) + threadIdx.x * kFloatsEach);
#pragma unroll
  for (int back = 1; back <= kNetReach; back += kQuad) {
    const int position = max(settled - back - static_cast<int>(threadIdx.x / kWarpLanes) % kQuad, 0);
    ptx::prefetch_to_l2(address_of(call.qkv.kept(slot, position), call.qkv.rows.dtype, channel));
    ptx::prefetch_to_l2(address_of(call.a.kept(slot, position), call.a.rows.dtype, head));
    ptx::prefetch_to_l2(address_of(call.b.kept(slot, position), call.b.rows.dtype, head));
  }
}

// For the whole block, in which a thread takes one channel of two tokens.
__device__ __forceinline__ void put_decays(const NetCall& call, const Request& request, int start, int head,
                                           float (&decays)[kQuad][kSize]) {
  const int channel = head * kSize + static_cast<int>(threadIdx.x % kSize);
  const auto first = static_cast<int>(threadIdx.x / kSize) * 2;
  const auto a = [&](int token) {
    return load_float(call.a.at(request, min(start + token, request.end() - 1)), call.a.rows.dtype, channel);
  };
  const float inputs[] = {a(first), a(first + 1)};
  const float dt_bias = load_float(call.dt_bias.data, call.dt_bias.dtype, channel);
  const float rate = elementary::exp(load_float(call.a_log.data, call.a_log.dtype, head));
#pragma unroll
  for (int i = 0; i < 2; ++i)
    decays[first + i][threadIdx.x % kSize] = channel_decay(inputs[i], rate, dt_bias, call.least_log_decay);
}

// The sums of one vector with a lane's columns as the quad found them, and with the quad's keys.
template <int Columns>
struct Sums {
  static_assert(kWarpColumns == kQuad, "the columns of a warp each take one token's key");

  __device__ __forceinline__ Sums(const float4* vector, const Fragment (&fragments)[Columns],
                                  const Fragment& own_key) {
    const Fragment fragment = Fragment::at(vector + lane_in_column());
#pragma unroll
    for (int i = 0; i < Columns; ++i) columns[i] = column_sum(fragments[i].dot(fragment));
    const float own = column_sum(own_key.dot(fragment));
#pragma unroll
    for (int i = 0; i < kQuad; ++i) overlaps[i] = __shfl_sync(kAllLanes, own, i);
  }

  float columns[Columns];
  float overlaps[kQuad];
};

template <int Columns, bool ByChannel>
__global__ void __launch_bounds__(kThreads, Columns < 4 ? 2 : 1) recur_directly(NetCall call) {
  constexpr int kBlockColumns = Columns * kColumnStep;
  __shared__ TokenHeads heads[kQuad];
  __shared__ float targets[kQuad][kBlockColumns];
  __shared__ TokenGates gates[kQuad];
  __shared__ ChannelHeads channels;  // These two take no room unless they are used.
  __shared__ alignas(16) float decays[kQuad][kSize];
  const auto stored_key = [&](int token) {
    return Fragment::at((ByChannel ? channels.undecayed_keys[token] : heads[token].key) + lane_in_column());
  };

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
  prefetch_state<Columns>(call, head, first_column, channel);
  ptx::wait_for_prior_kernels();

  const Request request = call.requests.at(static_cast<int>(blockIdx.z));
  if (!request.is_live()) return;
  Fragment fragments[Columns];
#pragma unroll
  for (int i = 0; i < Columns; ++i)
    fragments[i] = settled_fragment(call, request, head, first_column + column + i * kColumnStep);

#pragma unroll 1
  for (int start = request.stored_before; start < request.end(); start += kQuad) {
    const int end = min(request.end() - start, kQuad);
    if constexpr (ByChannel) {
      put_decays(call, request, start, head, decays);
      __syncthreads();
    }
    if (own_token < end) {
      const ConvWindow<1> window(call.qkv, call.conv_weight, request, start + own_token, 1, channel);
      const QuadGates quad(call, request, start, head);
      Vec8 x[1];
      window.convolve(x);
      if (makes_values) {
        const TokenGates own = ByChannel ? quad.without_decay(call) : quad.own(call);
        if (lane == own_token) gates[own_token] = own;
        const float gain = __shfl_sync(kAllLanes, own.gain, own_token);
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          if (lane * kVecSize < kBlockColumns) targets[own_token][lane * kVecSize + i] = gain * x[0][i];
        }
      } else if constexpr (ByChannel) {
        Vec8 product = filled_vec(1);
#pragma unroll 1
        for (int token = 0; token <= own_token; ++token) {
#pragma unroll
          for (int i = 0; i < kVecSize; ++i) product[i] *= decays[token][lane % kChains * kVecSize + i];
        }
        channels.put(own_token, product, heads[own_token], x[0], makes_key);
      } else {
        heads[own_token].put(x[0], makes_key);
      }
    }
    __syncthreads();

    // Tokens that the request lacks repeat its last, so that no branch keeps the sums from overlapping.
    const Fragment own_key = stored_key(min(lane % kQuad, end - 1));
    float changes[Columns][kQuad];
#pragma unroll
    for (int token = 0; token < kQuad; ++token) {
      const int source = min(token, end - 1);
      const Sums<Columns> sums(heads[source].key, fragments, own_key);
#pragma unroll
      for (int i = 0; i < Columns; ++i) {
        changes[i][token] =
            fmaf(-gates[source].beta, caught_up(sums.columns[i], sums.overlaps, changes[i], token),
                 targets[source][column + i * kColumnStep]);
      }
    }
#pragma unroll 1
    for (int token = max(request.first - start, 0); token < end; ++token) {
      const Sums<Columns> sums(heads[token].query, fragments, own_key);
      float* mixed = call.mixed_head(request.row_of(start + token), head) + first_column + column;
#pragma unroll
      for (int i = 0; i < Columns; ++i) {
        float sum = sums.columns[i];
        // A constant count keeps the arrays in registers.
#pragma unroll
        for (int j = 0; j < kQuad; ++j)
          sum = j <= token ? caught_up(sum, &sums.overlaps[j], &changes[i][j], 1) : sum;
        if (lane_in_column() == 0) mixed[i * kColumnStep] = sum * gates[token].scale;
      }
    }
    if (end < kQuad) return;

#pragma unroll
    for (int token = 0; token < kQuad; ++token) {
      const Fragment key = stored_key(token);
#pragma unroll
      for (int i = 0; i < Columns; ++i) fragments[i].add(key, changes[i][token]);
    }
#pragma unroll
    for (int i = 0; i < Columns; ++i) {
      if constexpr (ByChannel) {
        fragments[i].multiply(Fragment::at(channels.decays + lane_in_column()));
      } else {
        fragments[i].multiply(gates[kQuad - 1].scale);
      }
      if (start + kQuad == request.stored_after)
        fragments[i].store(
            stored_fragment(call, request.slot, head, first_column + column + i * kColumnStep));
    }
    __syncthreads();
  }
}

template <int Columns, bool ByChannel = false>
void launch_columns(const NetCall& call, Stream stream) {
  const Grid grid{.blocks = dim3(kSize / (Columns * kColumnStep), call.value_heads(), call.requests.count),
                  .threads = dim3(kThreads),
                  .shared_bytes = kSharedBytesBesideGemm};
  launch_kernel<recur_directly<Columns, ByChannel>>(grid, stream, call);
}

}  // namespace

void launch_direct(const NetCall& call, int columns_per_lane, Stream stream) {
  if (call.by_channel())
    return (columns_per_lane == 1 ? launch_columns<1, true> : launch_columns<4, true>)(call, stream);
  (columns_per_lane == 1 ? launch_columns<1> : launch_columns<2>)(call, stream);
}

}  // namespace samebits::deltanet
