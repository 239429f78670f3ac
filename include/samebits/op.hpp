// How every op is called. An op is a struct of views and options, such as Fp8Gemm:
//
//   run(Fp8Gemm{.a = a, .a_scale = a_scale, .b = b, .b_scale = b_scale, .out = out}, {.stream = stream});
//
// It runs where its tensors live: the twin on the CPU, a kernel variant on a GPU, with the same bits. An op
// never allocates GPU memory, synchronises, or reads GPU memory from the host, so any call can be captured in
// a graph.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "samebits/device.hpp"

namespace samebits {

// A numerics version names the orders of roundings, and a result keeps its bits within one. This is the
// newest.
inline constexpr int kNumericsVersion = 2;

// How to run an op. Only `numerics` changes a bit of the result.
struct Launch {
  Stream stream = nullptr;
  // Scratch memory on the op's device: at least Plan::workspace_bytes, 256-byte aligned, with any content.
  std::span<std::byte> workspace;
  // One of variants(op) to force. Empty lets dispatch choose.
  std::string_view variant;
  // Schedule as if the GPU had only this many SMs. Zero means all of them.
  int max_sms = 0;
  int numerics = kNumericsVersion;  // From 1 to the newest.
  // A hint that the kernel before is small, as between a model's products. A GEMM that loads its constant
  // weights beside that one then stays out of its way.
  bool follows_small_kernel = false;
};

struct Plan {
  Device device;
  std::string_view variant;  // "twin" on the CPU. The text lives as long as the program.
  std::size_t workspace_bytes = 0;
};

// Checks `op`, and says what run() would do and need. Throws InvalidArgument, naming the argument.
template <class Op>
Plan plan(const Op& op, const Launch& launch = {});

// Checks `op`, runs it (on a GPU: queues it), and says what ran.
template <class Op>
Plan run(const Op& op, const Launch& launch = {});

// Every variant that can take this call.
template <class Op>
std::vector<std::string_view> variants(const Op& op, int numerics = kNumericsVersion);

}  // namespace samebits
