// Barriers in shared memory, and reaching the other blocks of a cluster.
#pragma once

#include <cuda/ptx>

#include <cstdint>

#include "ptx/target.cuh"

namespace samebits::ptx {

// Where `local` lies in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ std::uint32_t cluster_address(const void* local, unsigned rank) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(local))), "r"(rank));
  return address;
}

// A phase ends when all arrivals have come and all announced bytes have landed, in either order.
struct Barrier {
  std::uint64_t state;

  __device__ __forceinline__ void init(std::uint32_t arrivals) { cuda::ptx::mbarrier_init(&state, arrivals); }
  __device__ __forceinline__ void arrive() { cuda::ptx::mbarrier_arrive(&state); }
  __device__ __forceinline__ void arrive_expecting(std::uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state, bytes);
  }
  // Arrives once this thread's cp.async copies so far have landed.
  __device__ __forceinline__ void arrive_after_copies() { cuda::ptx::cp_async_mbarrier_arrive_noinc(&state); }
  __device__ __forceinline__ bool has_ended(std::uint32_t parity) {
    return cuda::ptx::mbarrier_test_wait_parity(&state, parity);
  }
  // A new barrier counts as having just ended a phase of parity 1.
  __device__ __forceinline__ void wait(std::uint32_t parity) {
#if SAMEBITS_HOPPER_CODE
    while (!cuda::ptx::mbarrier_try_wait_parity(&state, parity)) {
    }
#else
    while (!has_ended(parity)) {
    }
#endif
  }
};

// Arrives at the barrier at a cluster_address(). It says "done reading" only: a release at cluster scope, as
// cuda::ptx has it, would cost a memory fence.
__device__ __forceinline__ void arrive_at(std::uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// After init(), and before the synchronisation that lets other threads, blocks or the copy engine use them.
__device__ __forceinline__ void publish_barriers() {
#if SAMEBITS_HOPPER_CODE
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
#endif
}

__device__ __forceinline__ void cluster_arrive() {
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
}
__device__ __forceinline__ void cluster_wait() { cuda::ptx::barrier_cluster_wait(); }

// One of the block's 16 numbered barriers, for `Threads` threads of which only those that sync wait. All
// that wait must do so at the same place in the code.
template <int Threads>
__device__ __forceinline__ void sync_numbered(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

// The same, and returns whether any of them voted yes.
template <int Threads>
__device__ __forceinline__ bool any_numbered(int barrier, bool vote) {
  int any;
  asm volatile(
      "{ .reg .pred vote; setp.ne.s32 vote, %3, 0; bar.red.or.pred vote, %1, %2, vote; selp.s32 %0, 1, 0, "
      "vote; }"
      : "=r"(any)
      : "r"(barrier), "n"(Threads), "r"(static_cast<int>(vote))
      : "memory");
  return any != 0;
}

// A numbered barrier for warps that get there at different places in the code.
__device__ __forceinline__ void meet_numbered(int barrier, unsigned threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int Threads>
__device__ __forceinline__ void arrive_numbered(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

// Stores to a cluster_address(), and counts 16 bytes on a barrier of the same block.
__device__ __forceinline__ void send_to_block(std::uint32_t target, float4 value, std::uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(target), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

// Lets the copy engine and wgmma see this thread's ordinary writes to shared memory.
__device__ __forceinline__ void publish_to_async_readers() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

}  // namespace samebits::ptx
