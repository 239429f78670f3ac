#include "core/stream.hpp"

#include "core/gpu.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits {

#if SAMEBITS_HAS_CUDA
std::shared_ptr<CUstream_st> make_stream(Device device) {
  if (!device.is_cuda()) return nullptr;
  const CurrentDevice current(device);
  cudaStream_t stream = nullptr;
  cuda_check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

std::function<void()> capture_graph(Device device, Stream stream, const std::function<void()>& body) {
  if (!device.is_cuda()) return body;
  const CurrentDevice current(device);
  // This mode also refuses allocation and synchronisation, which no op may do.
  cuda_check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    body();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  cuda_check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph, 0);
  cudaGraphDestroy(graph);
  cuda_check(status, "instantiating a graph");
  const std::shared_ptr<CUgraphExec_st> owner(executable, cudaGraphExecDestroy);
  return [owner, device, stream] {
    const CurrentDevice again(device);
    cuda_check(cudaGraphLaunch(owner.get(), stream), "replaying a graph");
  };
}
#else
std::shared_ptr<CUstream_st> make_stream(Device device) {
  require_usable(device);
  return nullptr;
}

std::function<void()> capture_graph(Device device, Stream /*stream*/, const std::function<void()>& body) {
  require_usable(device);
  return body;
}
#endif

}  // namespace samebits
