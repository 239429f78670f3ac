// Callers that share the library between threads, run out of memory, or lend too little of it.
#include <algorithm>
#include <array>
#include <latch>
#include <new>
#include <thread>

#include "core/dry_run.hpp"
#include "core/parallel.hpp"
#include "families/families.hpp"
#include "harness/stage.hpp"
#include "samebits/engine.hpp"
#include "samebits/error.hpp"
#include "samebits/hardware.hpp"
#include "samebits/samebits.h"
#include "support/tensors.hpp"

#if SAMEBITS_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace samebits::testing {
namespace {

constexpr int kThreads = 4;

void on_threads(const std::function<void(int)>& body) {
  std::latch start(kThreads);
  std::array<std::jthread, kThreads> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.at(thread) = std::jthread([&, thread] {
      start.arrive_and_wait();
      EXPECT_NO_THROW(body(thread));
    });
  }
}

const contract::Case& small_case(const contract::Spec& spec) {
  return spec.cases.at(std::ranges::find(spec.cases, true, &contract::Case::small) - spec.cases.begin());
}

// The threads meet each op together, so they also race to whatever its first call sets up.
void run_every_op_on_threads(Device device) {
  const bool has_twin = arithmetic_profile(device) == arithmetic_profile(Device::cpu());
  for (const contract::Spec& spec : contract::all_specs()) {
    const contract::Case& shape = small_case(spec);
    on_threads([&](int thread) {
      contract::Session session(device);
      contract::Stage stage(shape, session, has_twin);
      stage.load(contract::Truth(shape, thread % 2));
      for (const std::string_view variant : stage.call().variants()) {
        session.begin_trial();
        stage.reset();
        session.run(stage.call(), variant);
        for (const contract::Finding& finding : stage.inspect())
          ADD_FAILURE() << spec.op << " " << variant << ": " << finding.text;
      }
    });
  }
}

void run_engines_on_threads(Device device) {
  const Model model(data_path("models/llama"), {.device = device});
  const auto answer = [&](int thread) {
    const Request request{.prompt = std::vector<Token>(3 + thread, thread), .max_tokens = 6};
    return Engine(model).complete({request}).front().logits_sha256;
  };
  std::array<decltype(answer(0)), kThreads> answers;
  on_threads([&](int thread) { answers.at(thread) = answer(thread); });
  for (int thread = 0; thread < kThreads; ++thread) EXPECT_EQ(answers.at(thread), answer(thread));
}

TEST(Threads, RunEveryOpAtOnce) { run_every_op_on_threads(Device::cpu()); }

TEST(ThreadsGpu, RunEveryVariantAtOnceOnTheirOwnStreams) {
  SKIP_WITHOUT_GPU();
  run_every_op_on_threads(Device::cuda());
}

TEST(Threads, RunEnginesOfOneModel) { run_engines_on_threads(Device::cpu()); }

TEST(ThreadsGpu, RunEnginesOfOneModel) {
  SKIP_WITHOUT_GPU();
  run_engines_on_threads(Device::cuda());
}

TEST(OutOfMemory, InsideATwinReachesItsCaller) {
  const auto fail = [](std::int64_t /*first*/, std::int64_t /*end*/) { throw std::bad_alloc(); };
  EXPECT_THROW(parallel_for(1, 1, fail), std::bad_alloc);
  EXPECT_THROW(parallel_for(100, 1, fail), std::bad_alloc);
}

#if SAMEBITS_HAS_CUDA
void expect_shortage(std::string_view message) {
  EXPECT_TRUE(message.starts_with("allocating 1099511627776 bytes on cuda:0 failed: out of memory, with ") &&
              message.ends_with(" bytes free"))
      << message;
  EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  EXPECT_EQ(values_of(on_gpu(from_values(DType::f32, {2}, {1, 2}))), (std::vector<double>{1, 2}));
}

TEST(OutOfMemoryGpu, SaysWhatWasNeededAndLeavesNoError) {
  SKIP_WITHOUT_GPU();
  constexpr std::int64_t kBytes = std::int64_t{1} << 40;
  try {
    const Tensor tensor(DType::u8, {kBytes}, Device::cuda());
    ADD_FAILURE() << "a terabyte was allocated";
  } catch (const DeviceError& error) {
    expect_shortage(error.what());
  }
  void* data = nullptr;
  EXPECT_EQ(samebits_allocate({SAMEBITS_CUDA, 0}, kBytes, &data), SAMEBITS_DEVICE_ERROR);
  expect_shortage(samebits_last_error());
}

TEST(Workspace, ThatIsShortOrUnalignedIsRefusedBeforeAnyLaunch) {
  const DryRun dry_run;
  auto* nowhere = reinterpret_cast<std::byte*>(std::uintptr_t{1} << 40);  // NOLINT(*-int-to-ptr)
  int with_workspace = 0;
  for (const contract::Spec& spec : contract::all_specs()) {
    for (const contract::Case& shape : spec.cases) {
      const contract::Layout layout(shape);
      const contract::Call call =
          shape.bind(shape.narrowed(layout.views_at(nowhere, Device::cuda()), 0, shape.whole()));
      for (const std::string_view variant : call.variants()) {
        const std::size_t bytes = call.plan({.variant = variant}).workspace_bytes;
        if (bytes == 0) continue;
        ++with_workspace;
        const auto run_with = [&](std::size_t offset, std::size_t size) {
          call.run({.workspace = {nowhere + layout.bytes() + offset, size}, .variant = variant});
        };
        EXPECT_TRUE(refuses([&] { run_with(0, bytes - 1); }, "needs " + std::to_string(bytes))) << spec.op;
        EXPECT_TRUE(refuses([&] { run_with(16, bytes); }, "workspace must be aligned")) << spec.op;
      }
    }
  }
  EXPECT_GT(with_workspace, 0);
  EXPECT_TRUE(dry_run.launches.empty());
}
#endif

}  // namespace
}  // namespace samebits::testing
