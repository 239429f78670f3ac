// Qwen3.8-Flash-Next's first four layers, to the end of its context.
#include <algorithm>
#include <random>

#include "bench/model_cases.hpp"
#include "samebits/engine.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

TEST(LongContextGpu, TheLongestPromptHasOneHashInAnyChunks) {
  SKIP_WITHOUT_GPU();
  bench::ModelShape config = bench::flash_next(4);
  config.vocabulary = 4096;
  config.mixture.experts = 32;
  // In this format each layer adds much to the streams, so a wrong bit is not rounded away.
  const bench::RandomCheckpoint checkpoint(config, bench::WeightFormat::bf16, 0, Device::cuda());
  const Model model = bench::model_of(config, checkpoint.tensors(), {.device = Device::cuda()});

  Request request{.prompt = std::vector<Token>(262'143), .max_tokens = 1, .record_experts = true};
  std::mt19937 random(0);
  for (Token& token : request.prompt) token = static_cast<Token>(random() % config.vocabulary);
  const auto in_chunks_of = [&](std::int64_t chunk) {
    return Engine(model, {.chunk = chunk, .shuffle_pages = chunk}).complete({request}).at(0);
  };
  const Completion first = in_chunks_of(8192);
  ASSERT_EQ(first.finish, Finish::max_tokens);
  ASSERT_EQ(first.tokens.size(), 1);
  // The second size cuts blocks of the indexer.
  for (const std::int64_t chunk : {4096, 3001}) {
    const Completion again = in_chunks_of(chunk);
    EXPECT_EQ(again.logits_sha256, first.logits_sha256) << chunk;
    EXPECT_TRUE(again.experts == first.experts) << chunk;
  }

  // The first half of the prompt does reach the logits.
  std::reverse(request.prompt.begin(), request.prompt.begin() + 131'072);
  EXPECT_NE(in_chunks_of(8192).logits_sha256, first.logits_sha256);
}

}  // namespace
}  // namespace samebits::testing
