#include "harness/graph.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"

namespace samebits::contract {

std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  cuda_check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

std::function<void()> capture_graph(Stream stream, const std::function<void()>& body) {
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
  return [owner, stream] { cuda_check(cudaGraphLaunch(owner.get(), stream), "replaying a graph"); };
}

}  // namespace samebits::contract
#endif
