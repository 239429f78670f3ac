#include <algorithm>
#include <array>

#include "core/parallel.hpp"
#include "ops/hyper/manifold/op.hpp"

namespace samebits::manifold {
namespace {

using Four = std::array<float, kStreams>;
using Streams = std::array<const float*, kStreams>;
using Square = std::array<float, std::size_t{kStreams} * kStreams>;

SAMEBITS_CPU_CLONES float sum_of_products(const Streams& left, const Streams& right, int width) {
  float total = 0;
  for (int first = 0; first < width; first += kRun) {
    std::array<float, kRun / kNormChain> chains{};
    for (int stream = 0; stream < kStreams; ++stream) {
      for (int i = first; i < std::min(first + kRun, width); ++i) {
        float& chain = chains[(i - first) / kNormChain];
        chain = std::fma(left[stream][i], right[stream][i], chain);
      }
    }
    for (std::size_t step = 1; step < chains.size(); step *= 2) {
      for (std::size_t i = 0; i < chains.size(); i += 2 * step) chains[i] += chains[i + step];
    }
    total += chains[0];
  }
  return total;
}

// Each element's sum over its row, with a step of 1, or over its column, with one of 4.
Square sums_of(const Square& matrix, int step) {
  Square sums{};
  for (int i = 0; i < std::ssize(sums); ++i)
    sums[i] = (matrix[i] + matrix[i ^ step]) + (matrix[i ^ 2 * step] + matrix[i ^ 3 * step]);
  return sums;
}

Square mixing_matrix(const Call& call, const float* logits) {
  Square matrix{};
  for (int i = 0; i < std::ssize(matrix); ++i) {
    const float top = std::fmax(std::fmax(logits[i], logits[i ^ 1]), std::fmax(logits[i ^ 2], logits[i ^ 3]));
    matrix[i] = elementary::exp(logits[i] - top);
  }
  for (int round = 0; round < call.rounds; ++round) {
    const Square rows = sums_of(matrix, 1);
    for (int i = 0; i < std::ssize(matrix); ++i)
      matrix[i] = round == 0 ? matrix[i] / rows[i] + call.epsilon : matrix[i] / (rows[i] + call.epsilon);
    const Square columns = sums_of(matrix, kStreams);
    for (int i = 0; i < std::ssize(matrix); ++i) matrix[i] /= columns[i] + call.epsilon;
  }
  return matrix;
}

// Returns what each stream is read with.
Four make_gates(const Call& call, const Streams& streams, float* gates) {
  if (call.logits() == 0) return {0.25F, 0.25F, 0.25F, 0.25F};
  const float squares = sum_of_products(streams, streams, call.width);
  std::array<float, kLogits> logits{};
  for (int index = 0; index < call.logits(); ++index) {
    Streams weights{};
    for (std::ptrdiff_t stream = 0; stream < kStreams; ++stream)
      weights[stream] = call.projection.row<float>(index) + stream * call.width;
    logits[index] = call.logit(index, sum_of_products(streams, weights, call.width), squares);
  }
  if (call.logits() == kLogits) {
    std::transform(&logits[kStreams], &logits[kStreams] + kStreams, gates, write_gate);
    std::ranges::transform(mixing_matrix(call, &logits[kStreams] + kStreams), gates + kStreams,
                           narrow<float>);
  }
  return {call.read_gate(logits[0]), call.read_gate(logits[1]), call.read_gate(logits[2]),
          call.read_gate(logits[3])};
}

SAMEBITS_CPU_CLONES void mix_row(const Call& call, std::int64_t row) {
  const Streams streams{call.stream(row, 0), call.stream(row, 1), call.stream(row, 2), call.stream(row, 3)};
  auto* gates = call.gates.row<float>(row);
  for (int i = 0; i < call.width && call.y.data != nullptr; ++i) {
    const Four old{streams[0][i], streams[1][i], streams[2][i], streams[3][i]};
    const float y = load_float(call.y.row(row), call.y.dtype, i);
    for (int to = 0; to < kStreams; ++to)
      call.stream(row, to)[i] = narrow<float>(joined(gates, to, y, [&](int from) { return old[from]; }));
  }
  const Four read = make_gates(call, streams, gates);
  for (int i = 0; i < call.width; ++i) {
    float sum = 0;
    for (int stream = 0; stream < kStreams; ++stream) sum = std::fma(read[stream], streams[stream][i], sum);
    call.out.row<float>(row)[i] = narrow<float>(sum);
  }
}

}  // namespace

void twin(const ManifoldMix& op) {
  const Call call(op);
  parallel_for(call.out.rows, rows_per_piece(std::int64_t{kLogits} * call.width),
               [&](std::int64_t first, std::int64_t end) {
                 for (std::int64_t row = first; row < end; ++row) mix_row(call, row);
               });
}

}  // namespace samebits::manifold
