// Every way of scheduling requests against each request alone, on the CPU.
#include "samebits/engine.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <thread>

#include "engine/drafts.hpp"
#include "support/on_device.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

Model tiny_model(const std::string& name, Device device = Device::cpu()) {
  return Model(data_path("models/" + name), {.device = device});
}

// They start with parts of one text, and go on with few different tokens, so prefixes and n-grams recur.
std::vector<Request> mixed_requests(int count, std::uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<Request> requests(count);
  for (Request& request : requests) {
    for (auto position = static_cast<Token>(random() % 40); position > 0; --position)
      request.prompt.push_back(std::ssize(request.prompt) % 7 + 3);
    for (auto more = random() % 12 + 1; more > 0; --more)
      request.prompt.push_back(static_cast<Token>(random() % 4));
    if (random() % 4 == 0) request.forced.assign(random() % 6, static_cast<Token>(random() % 9));
    request.max_tokens =
        std::max<std::int64_t>(random() % 20, std::max<std::int64_t>(std::ssize(request.forced), 1));
    if (random() % 2 == 0)
      request.sampling = {.temperature = 0.8F, .top_k = 20, .top_p = 0.9F, .seed = random()};
    for (Token stop = 0; stop < 20; ++stop) request.stop_tokens.push_back(static_cast<Token>(random() % 200));
  }
  return requests;
}

std::vector<Completion> alone(const std::vector<Request>& requests, EngineOptions options = {}) {
  options.max_streams = 1;
  options.reuse_prefixes = false;
  return Engine(tiny_model("llama"), options).complete(requests);
}

auto promised(const Completion& one) {
  return std::tie(one.tokens, one.finish, one.logprobs, one.sampled_logprobs, one.choices, one.logits_sha256,
                  one.running_hashes);
}

void expect_same(const std::vector<Completion>& got, const std::vector<Completion>& expected) {
  ASSERT_EQ(got.size(), expected.size());
  for (std::size_t i = 0; i < got.size(); ++i)
    EXPECT_EQ(promised(got[i]), promised(expected[i])) << "request " << i;
}

std::int64_t total(const std::vector<Completion>& completions, std::int64_t Completion::*count) {
  std::int64_t sum = 0;
  for (const Completion& one : completions) sum += one.*count;
  return sum;
}

void drain(Engine& engine, std::vector<Completion>& completions) {
  while (!engine.idle()) {
    for (Progress& progress : engine.step()) {
      if (progress.completion) completions.at(progress.id) = *progress.completion;
    }
  }
}

class Engines : public OnDevice {
 protected:
  [[nodiscard]] Model model(const std::string& name = "llama") const { return tiny_model(name, device()); }
};

TEST_P(Engines, AnyOptionsGiveEachRequestItsOwnBits) {
  const std::vector<Request> requests = mixed_requests(12, 1);
  const std::vector<Completion> expected = alone(requests);
  ASSERT_GT(std::ranges::count(expected, Finish::stop_token, &Completion::finish), 0);
  std::mt19937 random(2);
  const auto one_of = [&](std::vector<std::int64_t> values) { return values[random() % values.size()]; };
  std::map<std::string, std::int64_t> happened;
  for (int trial = 0; trial < (device().is_cuda() ? 200 : 16); ++trial) {
    SCOPED_TRACE(trial);
    EngineOptions options{.max_streams = one_of({2, 5, 64}),
                          .chunk = one_of({3, 16, 0}),
                          .cache_tokens = one_of({80, 128, 0}),
                          .page_size = 16,
                          .reuse_prefixes = random() % 4 != 0,
                          .graphs = random() % 2 == 0,
                          .draft_tokens = trial % 4 == 0 ? 0 : one_of({1, 3}),
                          .shuffle_pages = random()};
    if (trial % 4 >= 2) options.draft_model = model(trial % 4 == 2 ? "llama" : "qwen3");
    Engine engine(model(), options);
    const std::vector<Completion> got = engine.complete(requests);
    expect_same(got, expected);
    happened["preemption"] += engine.stats().preemptions;
    happened["reuse"] += total(got, &Completion::reused_tokens);
    const std::int64_t accepted = total(got, &Completion::accepted_tokens);
    happened["acceptance"] += accepted;
    happened["rejection"] += total(got, &Completion::drafted_tokens) - accepted;
    if (device().is_cuda()) happened["replay"] += engine.stats().graph_replays;
  }
  for (const auto& [what, count] : happened) EXPECT_GT(count, 0) << what;
}

TEST_P(Engines, MasksFromAnotherThreadAndInterruptionsChangeNoBit) {
  const auto mask_for = [](std::int64_t token) { return TokenMasks::Mask(4, 0x11111111U << token % 4); };
  const auto masked_requests = [] {
    std::vector<Request> requests = mixed_requests(6, 5);
    for (Request& request : requests) request.masks.emplace();
    return requests;
  };
  const auto put_all = [&](const std::vector<Request>& requests, std::chrono::microseconds pause) {
    for (std::int64_t token = 0; token < 20; ++token) {
      for (const Request& request : requests) {
        std::this_thread::sleep_for(pause);
        if (request.masks) request.masks->put(mask_for(token));
      }
    }
  };
  const std::vector<Request> prepared = masked_requests();
  put_all(prepared, {});
  const std::vector<Completion> expected = alone(prepared);

  struct Interruption : std::exception {};
  std::mt19937 random(3);
  const auto poll = [&] {
    if (random() % 60 == 0) throw Interruption();
  };
  Engine engine(model(), {.page_size = 16, .poll = poll});
  const std::vector<Request> requests = masked_requests();
  for (const Request& request : requests) engine.submit(request);
  const std::jthread grammar(put_all, requests, std::chrono::microseconds(2000));
  std::vector<Completion> got(requests.size());
  int interruptions = 0;
  while (!engine.idle()) {
    try {
      drain(engine, got);
    } catch (const Interruption&) {
      ++interruptions;
    }
  }
  EXPECT_GT(interruptions, 0);
  expect_same(got, expected);
}

TEST_P(Engines, AModelAcceptsAllOfItsOwnDraftsEvenWhenSampling) {
  Engine engine(model(), {.page_size = 16, .draft_tokens = 4, .draft_model = model()});
  const Request request{
      .prompt = std::vector(20, 5), .max_tokens = 41, .sampling = {.temperature = 1, .seed = 7}};
  for (const Completion& got : engine.complete({request, request})) {
    EXPECT_EQ(got.drafted_tokens, 32);
    EXPECT_EQ(got.accepted_tokens, 32);
  }
  EXPECT_EQ(engine.stats().steps, 9);
}

TEST_P(Engines, ScoringInOneStepGivesTheBitsOfGeneration) {
  Request request{
      .prompt = {1, 2, 3}, .max_tokens = 30, .sampling = {.temperature = 1.5F, .top_p = 0.95F, .seed = 3}};
  const Completion generated = Engine(model()).complete({request})[0];
  request.forced = generated.tokens;
  Engine scorer(model());
  Completion scored = scorer.complete({request})[0];
  EXPECT_EQ(scorer.stats().steps, 1);
  EXPECT_EQ(std::exchange(scored.choices, {}), generated.tokens);
  EXPECT_EQ(promised(scored), promised(generated));
}

TEST_P(Engines, TracesAgreeExceptInAReusedPrefix) {
  const Request request{.prompt = std::vector(20, 9), .max_tokens = 6};
  const auto expected = alone({request}, {.chunk = 1, .trace_layers = true})[0].layer_hashes;
  const std::int64_t layers = model().info().layers;
  ASSERT_EQ(std::ssize(expected), 25 * layers);
  auto got = Engine(model(), {.page_size = 16, .draft_tokens = 2, .trace_layers = true})
                 .complete({request, request});
  EXPECT_EQ(got[0].layer_hashes, expected);
  auto reused = expected;
  std::fill_n(reused.begin(), 16 * layers, 0);
  EXPECT_EQ(got[1].layer_hashes, reused);
}

TEST_P(Engines, ArrivalsCancellationsAndInterruptionsChangeNoBit) {
  const std::vector<Request> requests = mixed_requests(24, 3);
  const std::vector<Completion> expected = alone(requests);
  std::mt19937 random(4);
  int interruptions = 0;
  Engine engine(
      model(),
      {.max_streams = 6, .chunk = 24, .cache_tokens = 160, .page_size = 16, .draft_tokens = 2, .poll = [&] {
         if (random() % 100 == 0) throw std::logic_error("interrupted");
       }});
  std::map<RequestId, std::vector<Token>> streamed;
  std::int64_t submitted = 0;
  int cancelled = 0;
  while (submitted < std::ssize(requests) || !engine.idle()) {
    if (submitted < std::ssize(requests) && random() % 2 == 0) engine.submit(requests[submitted++]);
    const RequestId victim = submitted - 1 - static_cast<RequestId>(random() % 24);
    if (const auto reached = victim % 3 == 0 ? engine.cancel(victim) : std::nullopt) {
      ++cancelled;
      EXPECT_EQ(reached->finish, Finish::cancelled);
      EXPECT_EQ(reached->tokens, streamed[victim]);
      EXPECT_TRUE(std::ranges::mismatch(reached->running_hashes, expected[victim].running_hashes).in1 ==
                  reached->running_hashes.end());
    }
    try {
      for (const Progress& progress : engine.step()) {
        const auto& [id, tokens, completion] = std::tie(progress.id, progress.tokens, progress.completion);
        streamed[id].insert(streamed[id].end(), tokens.begin(), tokens.end());
        if (!completion) continue;
        EXPECT_EQ(promised(*completion), promised(expected[id]));
        EXPECT_EQ(streamed[id], expected[id].tokens);
      }
    } catch (const std::logic_error&) {
      ++interruptions;
    }
  }
  EXPECT_GT(cancelled, 0);
  EXPECT_GT(interruptions, 0);
}

TEST_P(Engines, InterruptionsOfEarlyStepsChangeNoBit) {
  const std::vector<Request> requests = mixed_requests(6, 6);
  std::int64_t polls = 0;
  std::int64_t next_interruption = 1;
  Engine engine(model(), {.page_size = 16, .graphs = true, .poll = [&] {
                            if (++polls < next_interruption) return;
                            next_interruption = 2 * polls + 7;
                            throw std::logic_error("interrupted");
                          }});
  for (const Request& request : requests) engine.submit(request);
  std::vector<Completion> got(requests.size());
  int interruptions = 0;
  while (!engine.idle()) {
    try {
      drain(engine, got);
    } catch (const std::logic_error&) {
      ++interruptions;
    }
  }
  EXPECT_GT(interruptions, 0);
  EXPECT_GT(engine.stats().early_steps, 0);
  expect_same(got, alone(requests));
}

TEST_P(Engines, ACacheThatGrowsKeepsItsContentAndItsGraphs) {
  const std::vector<Request> requests(2, {.prompt = {4, 5}, .max_tokens = 8});
  Engine engine(model(), {.page_size = 2048});
  std::vector<Completion> got(2);
  engine.submit(requests[0]);
  for (int step = 0; step < 5; ++step) engine.step();
  const EngineStats before = engine.stats();
  EXPECT_EQ(before.cache_tokens, 2048);
  EXPECT_EQ(before.graph_captures > 0, device().is_cuda());

  // The second request gets no further than its prompt, which takes no graph.
  const RequestId second = engine.submit(requests[1]);
  engine.step();
  engine.cancel(second);
  drain(engine, got);
  EXPECT_EQ(engine.stats().cache_tokens, 4096);
  EXPECT_EQ(engine.stats().preemptions, 0);
  EXPECT_EQ(engine.stats().graph_captures, before.graph_captures);
  EXPECT_EQ(promised(got[0]), promised(alone(requests)[0]));
}

TEST_P(Engines, PromptsThatJoinDecodingRequestsChangeNoBit) {
  std::vector<Request> requests(6, {.max_tokens = 9});
  for (Token index = 0; index < 6; ++index) requests[index].prompt.assign(20 + 31 * index % 70, index);
  Engine engine(model(), {.page_size = 16, .draft_tokens = 2});
  for (std::size_t index = 0; index < requests.size(); index += 2) {
    engine.submit(requests[index]);
    engine.submit(requests[index + 1]);
    if (index + 2 < requests.size()) engine.step();
  }
  std::vector<Completion> got(requests.size());
  drain(engine, got);
  EXPECT_EQ(engine.stats().most_streams, 6);
  expect_same(got, alone(requests));
}

TEST_P(Engines, StepsAndMemoryGrowWithTheWork) {
  Engine engine(model(), {.reuse_prefixes = false});
  const Request request{.prompt = std::vector(device().is_cuda() ? 100 : 2, 7), .max_tokens = 6};
  const Completion expected = engine.complete({request})[0];
  const EngineStats solo = engine.stats();
  const std::vector<Completion> got = engine.complete(std::vector(device().is_cuda() ? 600 : 70, request));
  expect_same(got, std::vector(got.size(), expected));
  EXPECT_GT(engine.stats().working_bytes, solo.working_bytes);
  EXPECT_GE(engine.stats().most_streams, device().is_cuda() ? 300 : 64);
  EXPECT_LT(engine.stats().steps - solo.steps, 20);
}

TEST_P(Engines, ACallbackThatThrowsDropsItsRequestAlone) {
  std::vector<Request> requests(2, {.prompt = {4, 5}, .max_tokens = 4});
  const Completion expected = alone(requests)[1];
  requests[0].on_logits = [](const TensorView&) { throw std::logic_error("no room"); };
  Engine engine(model());
  for (const Request& request : requests) engine.submit(request);
  EXPECT_THROW(engine.step(), std::logic_error);
  std::vector<Completion> got(2);
  drain(engine, got);
  EXPECT_TRUE(got[0].tokens.empty());
  EXPECT_EQ(promised(got[1]), promised(expected));
}

INSTANTIATE_TEST_SUITE_P(On, Engines, ::testing::Bool(),
                         [](const auto& on_gpu) { return on_gpu.param ? "Gpu" : "Cpu"; });

TEST(Engine, StopsAtTheContextLimit) {
  const Model model = tiny_model("llama");
  const std::int64_t limit = model.info().context_limit;
  const Request request{.prompt = std::vector(limit - 2, 1), .max_tokens = INT64_MAX};
  const Completion got = Engine(model, {.draft_tokens = 8}).complete({request})[0];
  EXPECT_EQ(got.finish, Finish::context_limit);
  EXPECT_EQ(got.tokens.size(), 3U);
}

TEST(Engine, RefusesByName) {
  const Model model = tiny_model("llama");
  const std::int64_t limit = model.info().context_limit;
  const std::vector<std::pair<EngineOptions, std::string>> options{{{.max_streams = -1}, "max_streams"},
                                                                   {{.chunk = -1}, "chunk"},
                                                                   {{.page_size = 24}, "page_size"},
                                                                   {{.draft_model = model}, "draft_tokens"}};
  for (const auto& bad : options) EXPECT_TRUE(refuses([&] { Engine(model, bad.first); }, bad.second));

  Engine engine(model, {.cache_tokens = 128});
  const std::vector<std::pair<Request, std::string>> requests{
      {{}, "no tokens"},
      {{.prompt = {1}, .max_tokens = 0}, "max_tokens"},
      {{.prompt = {1}, .forced = {1, 2}, .max_tokens = 1}, "2 tokens are forced"},
      {{.prompt = {1}, .forced = {-1}}, "token -1 at position 1"},
      {{.prompt = std::vector(limit + 1, 1)},
       std::to_string(limit + 1) + " tokens, but the model's context limit is " + std::to_string(limit)},
      {{.prompt = {1, 2}, .max_tokens = 128}, "129 tokens in the cache, but cache_tokens is 128"},
      {{.prompt = {1}, .sampling = {.temperature = -1}}, "temperature"},
      {{.prompt = {1}, .sampling = {.top_k = -1}}, "top_k"},
      {{.prompt = {1}, .sampling = {.top_p = 0}}, "top_p"}};
  for (const auto& bad : requests) {
    EXPECT_TRUE(refuses([&] { engine.complete({{.prompt = {1}}, bad.first}); }, bad.second));
    EXPECT_TRUE(engine.idle());
  }
}

TEST(Drafts, FollowTheLongestMatchAndThenTheLatest) {
  using Tokens = std::vector<Token>;
  EXPECT_EQ(look_up_drafts(Tokens{1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3}, 2), (Tokens{4, 9}));
  EXPECT_EQ(look_up_drafts(Tokens{2, 3, 4, 2, 3, 5, 2, 3}, 5), (Tokens{5, 2, 3, 5, 2}));
  EXPECT_EQ(look_up_drafts(Tokens{1, 2, 3, 2}, 2), Tokens{});
  EXPECT_EQ(look_up_drafts(Tokens{1}, 2), Tokens{});
}

TEST(Drafts, AreChosenAmongTheIdsThatTheRequestHasLatelyUsed) {
  std::vector<Token> tokens(127, 1024);
  const auto parts = [&] { return likely_vocabulary(tokens, 8000).wanted.to_string(); };
  EXPECT_EQ(parts(), "11111111");
  tokens.insert(tokens.end(), 4, 7999);
  EXPECT_EQ(parts(), "00000010");
  tokens.push_back(7999);
  EXPECT_EQ(parts(), "10000010");
  tokens.insert(tokens.end(), 124, 1023);
  EXPECT_EQ(parts(), "00000001");
}

}  // namespace
}  // namespace samebits::testing
