#include "core/event.hpp"

#include "core/gpu.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits {

#if SAMEBITS_HAS_CUDA
Event::Event(Device device) : device_(device) {
  if (!device.is_cuda()) return;
  const CurrentDevice current(device);
  cudaEvent_t event = nullptr;
  cuda_check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  event_.reset(event, cudaEventDestroy);
}

void Event::record(Stream stream) {
  const CurrentDevice current(device_);
  if (event_) cuda_check(cudaEventRecord(event_.get(), stream), "recording an event");
}

void Event::hold_back(Stream stream) const {
  const CurrentDevice current(device_);
  if (event_) cuda_check(cudaStreamWaitEvent(stream, event_.get()), "joining two streams");
}

void Event::wait() const {
  const CurrentDevice current(device_);
  if (event_) cuda_check(cudaEventSynchronize(event_.get()), "waiting for the GPU");
}
#else
Event::Event(Device device) : device_(device) { require_usable(device); }
void Event::record(Stream /*stream*/) {}
void Event::hold_back(Stream /*stream*/) const {}
void Event::wait() const {}
#endif

}  // namespace samebits
