// Nothing here waits for the GPU between replays, so the host builds a graph while the one before runs.
#include "bench/timer.hpp"

#include <algorithm>
#include <thread>

#include "bench/gpu/data.hpp"
#include "core/cuda_check.hpp"

namespace samebits::bench {
namespace {

using GraphExec = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;
using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

constexpr std::int64_t kFlushBytes = 128 << 20;  // Over twice any Hopper's L2.

GraphExec capture(const Workload& workload, Stream stream) {
  cudaGraph_t graph = nullptr;
  cuda_check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
  try {
    for (int index = 0; index < workload.launches; ++index) workload.launch(index, stream);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  cuda_check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  cudaGraphExec_t exec = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&exec, graph);
  cudaGraphDestroy(graph);
  cuda_check(status, "instantiating a graph");
  return {exec, &cudaGraphExecDestroy};
}

class GpuTimer final : public Timer {
 public:
  GpuTimer() {
    fill_bytes(flush_, 1);
    cuda_check(cudaStreamCreate(&stream_), "creating a stream");
  }
  GpuTimer(const GpuTimer&) = delete;
  GpuTimer& operator=(const GpuTimer&) = delete;
  ~GpuTimer() override { cudaStreamDestroy(stream_); }

  std::vector<Timing> time(std::span<const Workload> workloads, int replays,
                           std::chrono::milliseconds rest) override {
    replays_.clear();
    std::vector<GraphExec> graphs;
    for (const Workload& workload : workloads) {
      workload.launch(0, stream_);  // Loads its kernels outside the capture.
      graphs.push_back(capture(workload, stream_));
      if (rest.count() > 0) {
        wait();
        std::this_thread::sleep_for(rest);
      }
      cuda_check(cudaGraphLaunch(graphs.back().get(), stream_), "uploading a graph");
    }
    for (int round = 0; round < replays; ++round) {
      for (std::size_t turn = 0; turn < workloads.size(); ++turn) {
        const std::size_t index = (turn + round) % workloads.size();
        replay(graphs[index], index, workloads[index].flush_l2);
      }
    }
    std::vector<Timing> timings;
    for (const std::vector<double>& times : finish(workloads)) timings.push_back(timing_of(times));
    return timings;
  }

  std::vector<Screening> screen(std::span<const Workload> workloads, const Outputs& outputs) override {
    replays_.clear();
    const TensorView sums = checksums_.view().slice(0, 1, std::ssize(workloads));
    fill_bytes(sums, 0, stream_);
    std::vector<Screening> results(workloads.size());
    std::vector<GraphExec> graphs;
    for (std::size_t index = 0; index < workloads.size(); ++index) {
      outputs.reset(stream_);
      try {
        workloads[index].launch(0, stream_);
        graphs.push_back(capture(workloads[index], stream_));
      } catch (const Error& error) {
        wait();  // Throws if the GPU is lost to the others as well.
        results[index].failure = error.what();
        continue;
      }
      for (const TensorView& view : outputs.written)
        add_checksum(view, sums.as<std::uint64_t>() + index, stream_);
      replay(graphs.back(), index, true);
      replay(graphs.back(), index, true);
    }
    const std::vector<std::vector<double>> times = finish(workloads);
    std::vector<std::uint64_t> checksums(workloads.size());
    copy(sums, TensorView::packed(checksums.data(), sums.dtype, sums.shape), stream_);
    for (std::size_t index = 0; index < workloads.size(); ++index) {
      results[index].checksum = checksums[index];
      if (!times[index].empty()) results[index].us = std::ranges::min(times[index]);
    }
    return results;
  }

 private:
  static constexpr std::int64_t kMaxWorkloads = 4096;

  void wait() const { cuda_check(cudaStreamSynchronize(stream_), "running a graph"); }

  void record(std::size_t event) {
    if (event == events_.size()) {
      cudaEvent_t created = nullptr;
      cuda_check(cudaEventCreate(&created), "creating an event");
      events_.emplace_back(created, &cudaEventDestroy);
    }
    cuda_check(cudaEventRecord(events_[event].get(), stream_), "recording an event");
  }

  void replay(const GraphExec& graph, std::size_t workload, bool flush_l2) {
    // Reading pushes other data out of L2, and leaves no dirty lines behind.
    if (flush_l2) add_checksum(flush_, checksums_.as<std::uint64_t>(), stream_);
    record(2 * replays_.size());
    cuda_check(cudaGraphLaunch(graph.get(), stream_), "replaying a graph");
    record(2 * replays_.size() + 1);
    replays_.push_back(workload);
  }

  // For each workload, the time of a launch in each of its replays.
  std::vector<std::vector<double>> finish(std::span<const Workload> workloads) {
    wait();
    std::vector<std::vector<double>> times(workloads.size());
    for (std::size_t i = 0; i < replays_.size(); ++i) {
      float ms = 0;
      cuda_check(cudaEventElapsedTime(&ms, events_[2 * i].get(), events_[2 * i + 1].get()),
                 "reading the timer");
      times[replays_[i]].push_back(ms * 1e3 / workloads[replays_[i]].launches);
    }
    return times;
  }

  Stream stream_ = nullptr;
  Tensor flush_{DType::u8, {kFlushBytes}, Device::cuda()};
  Tensor checksums_{DType::i64, {1 + kMaxWorkloads}, Device::cuda()};  // The first is the flush's.
  std::vector<Event> events_;                                          // Two for each replay.
  std::vector<std::size_t> replays_;                                   // The workload of each that is queued.
};

}  // namespace

std::unique_ptr<Timer> make_gpu_timer() { return std::make_unique<GpuTimer>(); }

}  // namespace samebits::bench
