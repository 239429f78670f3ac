// The kernels of the element-wise steps.
#include "ops/hyper/kernels/launches.hpp"
#include "ops/hyper/op.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::hyper {
namespace {

__global__ void __launch_bounds__(kRowGridThreads) inject_rows(Update update) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const int vecs = update.width / kVecSize;
  for_each_item(kStreams * vecs, [&](int item) {
    const int stream = item / vecs;
    const int column = item % vecs * kVecSize;
    float* x = update.stream(blockIdx.x, stream);
    const RawVec8 raw_y = load_raw<true>(update.y.row(blockIdx.x), update.y.dtype, column, update.width);
    Vec8 result;
    if (update.injection.data == nullptr) {
      result = widen(raw_y, update.y.dtype);
    } else {
      const float weight = update.injection.row<float>(blockIdx.x)[stream];
      result = widen(load_raw<true>(x, DType::f32, column, update.width), DType::f32);
      const Vec8 y = widen(raw_y, update.y.dtype);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) result[i] = injected(result[i], weight, y[i]);
    }
    store_vec<true>(x, DType::f32, column, update.width, result);
  });
}

__global__ void __launch_bounds__(kRowGridThreads) gate_rows(Gates gates) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  for_each_item(gates.items(), [&](int item) { gates.finish(blockIdx.x, item); });
}

__global__ void __launch_bounds__(kRowGridThreads) mean_rows(Matrix logits, Matrix normed, Matrix out) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const int width = static_cast<int>(out.columns);
  for_each_item(width / kVecSize, [&](int item) {
    const auto load = [&](const Matrix& matrix, int stream) {
      return load_raw<true>(matrix.row(blockIdx.x), matrix.dtype, stream * width + item * kVecSize,
                            kStreams * width);
    };
    RawVec8 raw[2][kStreams];
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      raw[0][stream] = load(logits, stream);
      raw[1][stream] = load(normed, stream);
    }
    Vec8 g[kStreams];
    Vec8 n[kStreams];
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      g[stream] = widen(raw[0][stream], logits.dtype);
      n[stream] = widen(raw[1][stream], normed.dtype);
    }
    Vec8 mean;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      mean[i] = gated_mean({g[0][i], g[1][i], g[2][i], g[3][i]}, {n[0][i], n[1][i], n[2][i], n[3][i]});
    }
    store_vec<true>(out.row(blockIdx.x), out.dtype, item * kVecSize, width, mean);
  });
}

void launch_inject(const HyperInject& op, const Launch& launch) {
  const Update update = update_of(op);
  launch_kernel<inject_rows>(row_grid(update.streams.rows, update.streams.columns / kVecSize), launch.stream,
                             update);
}

void launch_whole_gates(const HyperGates& op, const Launch& launch) { launch_gates(gates_of(op), launch); }

void launch_mean(const HyperMean& op, const Launch& launch) {
  const Matrix out = as_matrix(op.out);
  launch_kernel<mean_rows>(row_grid(out.rows, out.columns / kVecSize), launch.stream, joined(op.logits),
                           joined(op.normed), out);
}

}  // namespace

void launch_gates(const Gates& gates, const Launch& launch) {
  launch_kernel<gate_rows>(row_grid(gates.low.rows, gates.items()), launch.stream, gates);
}

std::span<const Variant<HyperInject>> inject_kernels() {
  static constexpr Variant<HyperInject> kVariants[] = {{"vector", launch_inject}};
  return kVariants;
}

std::span<const Variant<HyperGates>> gates_kernels() {
  static constexpr Variant<HyperGates> kVariants[] = {{"scalar", launch_whole_gates}};
  return kVariants;
}

std::span<const Variant<HyperMean>> mean_kernels() {
  static constexpr Variant<HyperMean> kVariants[] = {{"vector", launch_mean}};
  return kVariants;
}

}  // namespace samebits::hyper
