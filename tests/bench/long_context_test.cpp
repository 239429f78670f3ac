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
  DecoderConfig config = bench::flash_next(4);
  config.vocabulary = 4096;
  config.mixture.experts = 32;
  config.quantization.exl3 = true;
  const bench::RandomCheckpoint checkpoint(config, bench::WeightFormat::exl3_experts, 0, Device::cuda());
  const Model model = bench::model_of(config, checkpoint.tensors(), {.device = Device::cuda()});

  Request request{.prompt = std::vector<Token>(262'143), .max_tokens = 1};
  std::mt19937 random(0);
  for (Token& token : request.prompt) token = static_cast<Token>(random() % config.vocabulary);
  const auto hash_in_chunks_of = [&](std::int64_t chunk) {
    const Completion completion =
        Engine(model, {.chunk = chunk, .shuffle_pages = chunk}).complete({request}).at(0);
    EXPECT_EQ(completion.finish, Finish::max_tokens);
    EXPECT_EQ(completion.tokens.size(), 1);
    return completion.logits_sha256;
  };
  const std::string hash = hash_in_chunks_of(8192);
  EXPECT_EQ(hash_in_chunks_of(4096), hash);
  EXPECT_EQ(hash_in_chunks_of(3001), hash);  // These cut blocks of the indexer.

  // The first half of the prompt does reach the logits.
  std::reverse(request.prompt.begin(), request.prompt.begin() + 131'072);
  EXPECT_NE(hash_in_chunks_of(8192), hash);
}

}  // namespace
}  // namespace samebits::testing
