// The gated norm, alone and as a delta net's last launch.
#include "core/carve_out.hpp"
#include "core/launch.cuh"
#include "ops/deltanet/kernels/channels.cuh"
#include "ops/deltanet/kernels/remember.cuh"
#include "ops/deltanet/op.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/quantize/kernels/quantize.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::deltanet {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockRuns = kThreads / kChains;

// Sixteen lanes take `Heads` adjacent heads of a row. kind_of(row) is called once the loads are on their way.
template <int Heads, class KindOf>
__device__ __forceinline__ void norm_heads(const NormCall& call, DType x_dtype, unsigned block,
                                           const KindOf& kind_of) {
  const int head = static_cast<int>(block * kBlockRuns + threadIdx.x / kChains) * Heads;
  const int own_row = call.heads.divide(head);
  // Lanes past the last row only keep their warp whole.
  const int row = min(own_row, static_cast<int>(call.z.rows) - 1);
  const int inner = static_cast<int>(threadIdx.x % kChains) * kVecSize;
  const int column = call.heads.remainder(head) * kSize + inner;
  const std::byte* x_row = ptx::hoisted(call.x.row(row));
  const std::byte* z_row = ptx::hoisted(call.z.row(row));
  GroupLane<kChains, true> lane;
  lane.place({call.q, call.scale, call.ue8m0}, own_row, column);
  if (block == 0) ptx::prefetch_to_l2(address_of(call.weight.data, call.weight.dtype, inner));
  ptx::wait_for_prior_kernels();

  RawVec8 raw_x[Heads];
  RawVec8 raw_z[Heads];
#pragma unroll
  for (int i = 0; i < Heads; ++i) {
    raw_x[i] = load_raw<true>(x_row, x_dtype, column + i * kSize, INT_MAX);
    raw_z[i] = load_raw<true>(z_row, call.z.dtype, column + i * kSize, INT_MAX);
  }
  const RawVec8 raw_weight = load_raw<true>(call.weight.data, call.weight.dtype, inner, INT_MAX);
  const Kind kind = kind_of(row);
  const Vec8 weight = widen(raw_weight, call.weight.dtype);
#pragma unroll
  for (int own = 0; own < Heads; ++own) {
    Vec8 x = widen(raw_x[own], x_dtype);
    const float factor = norm_factor(sum_of_squares(x), call.epsilon);
    const Vec8 gates = gates_of(call.gate, widen(raw_z[own], call.z.dtype));
#pragma unroll
    for (int i = 0; i < kVecSize; ++i)
      x[i] = kind == Kind::live ? x[i] * factor * weight[i] * gates[i] : filler(kind);

    if (call.out.data != nullptr && row == own_row)
      store_vec<true>(call.out.row(row), call.out.dtype, column + own * kSize, INT_MAX, x);
    if (call.q.data == nullptr) continue;
    if (own > 0) lane.place({call.q, call.scale, call.ue8m0}, own_row, column + own * kSize);
    lane.quantize({narrowed(x, call.normed_dtype)}, call.normed_dtype);
  }
}

__global__ void __launch_bounds__(kThreads) gated_norm(NormCall call) {
  ptx::allow_next_kernel();
  norm_heads<1>(call, call.x.dtype, blockIdx.x, [](int) { return Kind::live; });
}

// How the rings' rows are dealt to a request's blocks: first qkv, and then a and b side by side.
struct RingBlocks {
  int qkv_pieces;
  int a_pieces;
  int b_pieces;
  Divisor each;
};

// The first blocks update the rings, and the others apply the norm. A carve-out belongs to a kernel, so there
// is one for each.
template <std::size_t SharedBytes, int Heads>
__global__ void __launch_bounds__(kThreads) finish_net(NetCall call, RingBlocks rings) {
  ptx::allow_next_kernel();
  const unsigned ring_blocks = call.requests.count * rings.each.value;
  if (blockIdx.x >= ring_blocks) {
    return norm_heads<Heads>(call.norm, DType::f32, blockIdx.x - ring_blocks,
                             [&](int row) { return call.requests.owner_of(row).kind; });
  }
  ptx::wait_for_prior_kernels();
  const int block = static_cast<int>(blockIdx.x);
  const Request request = call.requests.at(rings.each.divide(block));
  if (!request.is_live()) return;
  const int piece = rings.each.remainder(block) * kThreads + static_cast<int>(threadIdx.x);
  const int of_a = piece - rings.qkv_pieces;
  const int of_b = of_a - rings.a_pieces;
  if (of_a < 0) {
    remember<uint4>(call.qkv, request, piece);
  } else if (of_b < rings.b_pieces) {
    const Inputs gate = of_b < 0 ? call.a : call.b;
    remember<std::uint16_t>(gate, request, of_b < 0 ? of_a : of_b);
  }
}

Grid norm_grid(const NormCall& call, int run_heads, std::int64_t other_blocks, std::size_t shared_bytes) {
  const std::int64_t blocks = ceil_div(call.z.rows * call.heads.value, kBlockRuns * run_heads) + other_blocks;
  return {.blocks = dim3(blocks), .threads = dim3(kThreads), .shared_bytes = shared_bytes};
}

template <std::size_t SharedBytes, int Heads>
void launch_finish_with(const NetCall& call, Stream stream) {
  RingBlocks rings{pieces_of_row<uint4>(call.qkv), pieces_of_row<std::uint16_t>(call.a),
                   pieces_of_row<std::uint16_t>(call.b)};
  rings.each = Divisor::of(ceil_div(rings.qkv_pieces + rings.a_pieces + rings.b_pieces, kThreads));
  const std::int64_t ring_blocks = std::int64_t{call.requests.count} * rings.each.value;
  launch_kernel<finish_net<SharedBytes, Heads>>(norm_grid(call.norm, Heads, ring_blocks, SharedBytes), stream,
                                                call, rings);
}

void launch_norm(const GatedNorm& op, const Launch& launch) {
  const NormCall call(op);
  launch_kernel<gated_norm>(norm_grid(call, 1, 0, 0), launch.stream, call);
}

}  // namespace

void launch_finish(const NetCall& call, bool beside_gemm, Stream stream) {
  if (beside_gemm) return launch_finish_with<kSharedBytesBesideGemm, 1>(call, stream);
  // With many rows, a thread sets up once for two heads.
  (call.value_heads() % 2 == 0 ? launch_finish_with<0, 2> : launch_finish_with<0, 1>)(call, stream);
}

std::span<const Variant<GatedNorm>> norm_kernels() {
  static constexpr Variant<GatedNorm> kVariants[] = {{"lanes16", launch_norm}};
  return kVariants;
}

}  // namespace samebits::deltanet
