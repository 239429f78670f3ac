#include "core/launch.cuh"
#include "ops/gemm/grouped/kernels/block_lists.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::grouped {
namespace {

constexpr int kRunThreads = 512;
constexpr int kCountThreads = 128;
// Rows whose runs are found at once, a word of bits for each thread. A run that goes on counts as a new one.
constexpr int kPassRows = 32 * kRunThreads;

// A run's blocks lie side by side in the list and are equally tall to within a band of 64 rows, so they
// read their weights at about the same time.
__device__ __forceinline__ void add_blocks(const ListBuffers& list, int& count, int group, int first_row,
                                           int rows, int block_rows) {
  int blocks = ceil_div(rows, block_rows);
  RowBlock* next = list.blocks + atomicAdd(&count, blocks);
  for (; blocks > 0; --blocks) {
    const int taken = min(min(round_up(ceil_div(rows, blocks), 64), block_rows), rows);
    *next++ = {group, first_row, taken};
    first_row += taken;
    rows -= taken;
  }
}

// The one block of a kernel calls fill(count), which adds to the list.
template <class Fill>
__device__ __forceinline__ void make_list(const ListBuffers& list, const Fill& fill) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  ptx::allow_next_kernel();
  __syncthreads();
  ptx::wait_for_prior_kernels();
  fill(count);
  __syncthreads();
  if (threadIdx.x == 0) {
    *list.count = count;
    *list.claimed = 0;
  }
}

__global__ void __launch_bounds__(kRunThreads)
    list_runs_kernel(const int* ids, int rows, int groups, int block_rows, ListBuffers list) {
  // Bit r is set where a run starts on row r of the pass, and from the pass's end on.
  __shared__ unsigned starts[kRunThreads + 1];
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) starts[kRunThreads] = 1;
  make_list(list, [&](int& count) {
    for (int first = 0; first < rows; first += kPassRows) {
      const int length = min(kPassRows, rows - first);
      const int* pass = ids + first;
      // All loads come first, so that they take one trip to memory.
      unsigned starts_here = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int row = i * kRunThreads + thread;
        const int inside = min(row, length - 1);
        const bool differs = pass[inside] != pass[max(inside - 1, 0)];
        starts_here |= static_cast<unsigned>(differs | (row == 0) | (row >= length)) << i;
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const unsigned word = __ballot_sync(0xFFFFFFFF, (starts_here >> i & 1) != 0);
        if (thread % 32 == 0) starts[(i * kRunThreads + thread) / 32] = word;
      }
      __syncthreads();
      for (unsigned bits = starts[thread]; bits != 0;) {
        const int start = thread * 32 + __ffs(bits) - 1;
        if (start >= length) break;
        bits &= bits - 1;
        int word = thread;
        unsigned later = bits;
        while (later == 0) later = starts[++word];
        const int group = pass[start];
        if (group >= 0 && group < groups)
          add_blocks(list, count, group, first + start, word * 32 + __ffs(later) - 1 - start, block_rows);
      }
      __syncthreads();
    }
  });
}

__global__ void __launch_bounds__(kCountThreads)
    list_counted_kernel(const int* counts, int groups, int group_rows, int block_rows, ListBuffers list) {
  make_list(list, [&](int& count) {
    for (int group = static_cast<int>(threadIdx.x); group < groups; group += kCountThreads)
      add_blocks(list, count, group, group * group_rows, min(max(counts[group], 0), group_rows), block_rows);
  });
}

}  // namespace

void list_runs(const int* ids, int rows, int groups, int block_rows, const ListBuffers& list, Stream stream) {
  launch_kernel<list_runs_kernel>({1, kRunThreads}, stream, ids, rows, groups, block_rows, list);
}

void list_counted(const int* counts, int groups, int group_rows, int block_rows, const ListBuffers& list,
                  Stream stream) {
  launch_kernel<list_counted_kernel>({1, kCountThreads}, stream, counts, groups, group_rows, block_rows,
                                     list);
}

}  // namespace samebits::grouped
