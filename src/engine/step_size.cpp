#include "engine/step_size.hpp"

#include <algorithm>
#include <bit>

#include "core/free_memory.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kFirstChunk = 512;
constexpr std::int64_t kLargestChunk = 8192;
constexpr std::int64_t kCpuStreams = 64;
// Logits are far wider than activations, so a step has room for fewer rows of them.
constexpr std::int64_t kMaxOutputs = 512;
// For activations and the workspace, as overestimated from a smaller step. With CUDA's 0.9 GB, one request
// then stays under 2 GB.
constexpr std::size_t kBytesAlone = 1'125'000'000;
constexpr std::size_t kBytesInBatch = std::size_t{3} << 30;
// In a layer. Each chunk reads them all, so with more even a lone prompt needs the rows of a batch.
constexpr std::int64_t kManyExpertWeights = std::int64_t{1} << 32;

// Logits and their adjusted copy take at most a tenth of what is free.
std::int64_t outputs_that_fit(const ModelSizes& sizes, Device device) {
  if (!device.is_cuda()) return kMaxOutputs;
  const std::size_t rows = obtainable_bytes(device) / 10 / (2 * sizeof(float) * sizes.vocabulary);
  return static_cast<std::int64_t>(std::bit_floor(std::clamp<std::size_t>(rows, 1, kMaxOutputs)));
}

}  // namespace

StepSize::StepSize(const EngineOptions& options, const ModelSizes& sizes, const Work& work, Device device,
                   const Ranks& ranks, bool has_hooks)
    : device_(device),
      ranks_(ranks),
      bytes_alone_(work.expert_weights > kManyExpertWeights ? kBytesInBatch : kBytesAlone) {
  const std::int64_t outputs = ranks.least(outputs_that_fit(sizes, device));
  const std::int64_t usual_streams = device.is_cuda() ? outputs : kCpuStreams;
  const std::int64_t streams = options.max_streams > 0 ? options.max_streams : usual_streams;
  const std::int64_t usual_chunk = device.is_cuda() && !has_hooks ? kLargestChunk : kFirstChunk;
  const std::int64_t rows =
      std::min(options.chunk > 0 ? options.chunk : usual_chunk, streams * sizes.context_limit);
  capacity_ = {.rows = rows, .pieces = streams, .outputs = std::min(rows, std::max(outputs, streams))};
  rows_ = options.chunk > 0 ? rows : std::min(rows, kFirstChunk);
}

void StepSize::note_step(std::int64_t rows, std::size_t bytes, bool is_alone) {
  if (rows_ == capacity_.rows || 2 * rows <= rows_) return;
  const std::size_t budget =
      std::min(is_alone ? bytes_alone_ : kBytesInBatch, bytes + ranks_.obtainable_bytes(device_) / 2);
  const auto fitting = static_cast<std::int64_t>(std::bit_floor(budget * rows / bytes));
  rows_ = std::clamp(ranks_.least(fitting), rows_, capacity_.rows);
}

}  // namespace samebits
