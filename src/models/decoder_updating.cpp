// How a decoder's weights are overwritten in place.
#include "core/gpu.hpp"
#include "models/decoder.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits {
namespace {

// Engines, and whoever made the new tensors, have streams that the default one does not wait for.
void wait_for_all_streams(Device device) {
  if (!device.is_cuda()) return;
  const CurrentDevice current(device);
#if SAMEBITS_HAS_CUDA
  cuda_check(cudaDeviceSynchronize(), "waiting for the GPU");
#endif
}

}  // namespace

WeightUpdate Decoder::plan_update(const NamedTensors& tensors, const OnRead& on_read) const {
  wait_for_all_streams(device());
  return slots_.plan(tensors, device(), on_read);
}

void Decoder::update(const NamedTensors& tensors, const OnRead& on_read) {
  const WeightUpdate planned = plan_update(tensors, on_read);
  if (planned.writes.empty()) return;
  WeightWriter writer(device(), config_.quantization.fp8.ue8m0, on_read);
  for (const auto& [source, target] : planned.writes) writer.reserve(source.weight, target.weight, dtype());
  ++weights_version_;
  for (const auto& [source, target] : planned.writes) writer.write(source, target, dtype());
  synchronize(device());
}

}  // namespace samebits
