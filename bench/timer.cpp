#include "timer.hpp"

#include <algorithm>
#include <memory>
#include <vector>

#include "core/cuda_check.hpp"
#include "gpu_data.hpp"

namespace samebits::bench {
namespace {

using GraphExec = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;

GraphExec capture(const Workload& workload, Stream stream) {
  cudaGraph_t graph = nullptr;
  cuda_check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
  try {
    for (int index = 0; index < workload.launches; ++index) workload.launch(index, stream);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  cuda_check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  cudaGraphExec_t exec = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&exec, graph);
  cudaGraphDestroy(graph);
  cuda_check(status, "instantiating a graph");
  return {exec, &cudaGraphExecDestroy};
}

}  // namespace

Timer::Timer() : flush_(DType::u8, {kColdBytes}, Device::cuda()) {
  fill_bytes(flush_, 1);
  cuda_check(cudaStreamCreate(&stream_), "creating a stream");
  cuda_check(cudaEventCreate(&start_), "creating an event");
  cuda_check(cudaEventCreate(&stop_), "creating an event");
}

Timer::~Timer() {
  cudaEventDestroy(stop_);
  cudaEventDestroy(start_);
  cudaStreamDestroy(stream_);
}

Timing Timer::time(const Workload& workload, int replays) {
  const GraphExec graph = capture(workload, stream_);
  std::vector<double> times;
  for (int replay = -1; replay < replays; ++replay) {  // The first uploads the graph.
    if (workload.flush_l2) read_all(flush_, stream_);
    cuda_check(cudaEventRecord(start_, stream_), "recording an event");
    cuda_check(cudaGraphLaunch(graph.get(), stream_), "replaying a graph");
    cuda_check(cudaEventRecord(stop_, stream_), "recording an event");
    cuda_check(cudaEventSynchronize(stop_), "running a graph");
    float ms = 0;
    cuda_check(cudaEventElapsedTime(&ms, start_, stop_), "reading the timer");
    if (replay >= 0) times.push_back(ms * 1e3 / workload.launches);
  }
  std::ranges::sort(times);
  const double median = times[replays / 2];
  return {median, (times[replays - 1 - replays / 4] - times[replays / 4]) / median};
}

}  // namespace samebits::bench
