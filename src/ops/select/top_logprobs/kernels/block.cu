// The kernel of the top log-probabilities: a block for each row. Thread t owns tokens t, t + 1024 and so on,
// and holds the best of them that is not yet listed. So listing a token reads only its owner's tokens again.
#include "core/launch.cuh"
#include "ops/select/kernels/across_block.cuh"
#include "ops/select/top_logprobs/order.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits {
namespace {

using top_logprobs::Call;
using top_logprobs::Key;
using top_logprobs::kNoKey;

static_assert(kLogitRowThreads * kLogitRowThreads >= Sample::kMaxVocabulary,
              "the block reads all of one owner's tokens at once");
static_assert(TopLogprobs::kMaxTokens < kLogitRowThreads, "each place is written by a thread of its own");

__global__ void __launch_bounds__(kLogitRowThreads, 1) list_best_tokens(Call call) {
  __shared__ Key best[TopLogprobs::kMaxTokens];
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const std::int64_t row = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  const float* logits = call.logits(row);
  const int width = logits == nullptr ? 0 : call.vocabulary;

  Key mine = kNoKey;
#pragma unroll 8
  for (int id = thread; id < width; id += kLogitRowThreads)
    mine = cuda::maximum<Key>{}(mine, sampling::key_of(logits[id], id));

  for (int place = 0; place < call.keys(); ++place) {
    const Key listed = largest_in_block(mine);
    if (thread == 0) best[place] = listed;
    const int owner = sampling::id_of(listed) % kLogitRowThreads;
    const int id = owner + thread * kLogitRowThreads;
    const Key key = id < width ? sampling::key_of(logits[id], id) : kNoKey;
    const Key next = largest_in_block(key < listed ? key : kNoKey);
    if (thread == owner) mine = next;
  }

  sampling::Mass mass = 0;
  if (Call::has_distribution(best)) {
    const sampling::Softmax softmax = Call::softmax(best);
#pragma unroll 8
    for (int id = thread; id < width; id += kLogitRowThreads) mass += softmax.mass(logits[id]);
  }
  mass = across_block(mass, cuda::std::plus<sampling::Mass>{});
  if (thread <= call.k) call.write(row, thread, best, mass);
}

void launch_listing(const TopLogprobs& op, const Launch& launch) {
  launch_kernel<list_best_tokens>({.blocks = dim3(op.ids.shape[0]), .threads = dim3(kLogitRowThreads)},
                                  launch.stream, Call(op));
}

}  // namespace

std::span<const Variant<TopLogprobs>> top_logprobs_kernels() {
  static constexpr Variant<TopLogprobs> kVariants[] = {{"block", launch_listing}};
  return kVariants;
}

}  // namespace samebits
