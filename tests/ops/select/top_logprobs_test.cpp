#include <random>

#include "ops/select/top_logprobs/op.hpp"
#include "samebits/sampling.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

float logprob_from_sample(const TensorView& logits, std::int32_t token) {
  const Tensor zero = from_values(DType::f32, {1}, {0});
  const Tensor none = from_integers({0});
  const Tensor logprobs(DType::f32, {1, 2});
  run(Sample{logits, zero, none, zero, Tensor(DType::i64, {1}), none, from_integers({token}),
             Tensor(DType::i32, {1}), logprobs});
  return *logprobs.as<float>();
}

TEST(TopLogprobs, GivesTheBitsOfSample) {
  std::mt19937 random(1);
  for (const int width : {1, 2, 5, 3000}) {
    std::vector<float> values(width);
    for (float& value : values) value = static_cast<float>(random() % 1000) / 37;
    const Tensor logits = from_values(DType::f32, {1, width}, values);
    for (const int k : {0, std::min(width, 20)}) {
      const Tensor scored(DType::f32, {1});
      const Tensor ids(DType::i32, {1, k});
      const Tensor logprobs(DType::f32, {1, k});
      run(TopLogprobs{logits, from_integers({0}), from_integers({width - 1}), scored, ids, logprobs});
      EXPECT_EQ(*scored.as<float>(), logprob_from_sample(logits, width - 1));
      for (int place = 0; place < k; ++place)
        EXPECT_EQ(logprobs.as<float>()[place], logprob_from_sample(logits, ids.as<std::int32_t>()[place]));
    }
  }
}

TEST(TopLogprobs, RefusesTooManyTokens) {
  const auto list_too_many = [] {
    run(TopLogprobs{Tensor(DType::f32, {1, 99}), from_integers({0}), from_integers({0}),
                    Tensor(DType::f32, {1}), Tensor(DType::i32, {1, 65}), Tensor(DType::f32, {1, 65})});
  };
  EXPECT_TRUE(refuses(list_too_many, "at most 64 columns"));
}

}  // namespace
}  // namespace samebits::testing
