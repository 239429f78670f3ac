// Many generations at once. A request's tokens, log-probabilities and logits depend on the model and on the
// request alone: not on its batch-mates, on any EngineOptions, or on the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "samebits/model.hpp"
#include "samebits/op.hpp"

namespace samebits {

// docs/orders/sampling.md gives the order in which these apply. A token's noise is keyed by the seed and by
// its position in the sequence.
struct Sampling {
  float temperature = 0;   // Zero is greedy.
  std::int32_t top_k = 0;  // Zero keeps all.
  float top_p = 1;
  std::uint64_t seed = 0;
  float min_p = 0;  // From 0 to 1: drops tokens less likely than this share of the best one's probability.
  float repetition_penalty = 1;  // From 0.01 to 100, for the tokens of the prompt and of the completion.
  // These two are from -2 to 2, for the tokens of the completion, the forced ones included.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::map<Token, float> logit_bias;  // From -100 to 100, or -infinity.
};

// Which tokens a request may choose, as a grammar finds them out. Copies share one queue, which any thread
// may use. A request whose next mask is late sits out steps, and the others go on.
class TokenMasks {
 public:
  // Bit t % 32 of word t / 32 allows token t. Missing words are zero.
  using Mask = std::vector<std::uint32_t>;

  TokenMasks();

  // One for each token of the completion in turn, the forced ones included.
  void put(Mask mask) const;
  // For the engine: those that were put since the last call.
  [[nodiscard]] std::vector<Mask> take() const;

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

// A row's best tokens with their log-probabilities: by logit, and then by lower id.
using TopTokens = std::vector<std::pair<Token, float>>;

struct Request {
  std::vector<Token> prompt;
  // Taken as the first tokens of the completion, whatever the model would choose, and run as prefill. With
  // max_tokens equal to their count, the request only scores them.
  std::vector<Token> forced;
  std::int64_t max_tokens = 64;    // The forced ones included.
  std::vector<Token> stop_tokens;  // A forced token never stops a request.
  Sampling sampling;
  bool hash_logits = true;  // It brings each row of logits to the host.
  // These keep the request from reusing a prefix, for which they are not known.
  bool record_experts = false;
  bool record_blocks = false;  // Those that sparse attention chose.
  // Gets the row that each token is chosen from, in order and a few at a time, as packed f32
  // [rows, vocabulary] on the CPU that are valid during the call. It must not call the engine.
  std::function<void(const TensorView&)> on_logits;
  std::int32_t top_logprobs = 0;  // How many of the best tokens to list beside each scored one, up to 20.
  bool score_prompt = false;      // It changes no other result, but keeps the request from reusing a prefix.
  std::optional<TokenMasks> masks;  // For this request alone. It then takes no drafts.
  std::string cache_salt;           // Only requests with the same one share prefixes.
};

enum class Finish : std::uint8_t {
  stop_token,
  max_tokens,
  context_limit,
  invalid_logits,  // The next token's logits hold NaN or +infinity, or nothing but -infinity is allowed.
  cancelled,
  stop_string,  // See Completion::cut.
};

struct Completion {
  std::vector<Token> tokens;  // The forced ones and the stop token included.
  Finish finish = Finish::max_tokens;
  std::vector<float> logprobs;          // Of each token, from the model's own logits.
  std::vector<float> sampled_logprobs;  // After its mask and all of Sampling.
  std::vector<TopTokens> top_logprobs;  // If asked for, for each token, from the model's own logits.
  // With score_prompt, for each token of the prompt but the first.
  std::vector<float> prompt_logprobs;
  std::vector<TopTokens> prompt_top_logprobs;
  std::vector<Token> choices;  // For each forced token, the one that would have been chosen.
  // With hash_logits, the SHA-256 of the rows of logits as little-endian f32: all of them, and for each token
  // those up to its own.
  std::string logits_sha256;
  std::vector<std::string> running_hashes;
  std::int64_t prompt_tokens = 0;
  // What the next three cover: once it has ended, the prompt and all of the tokens but the last.
  std::int64_t positions = 0;
  std::vector<std::int32_t> experts;  // With record_experts: [positions, sparse layers, experts per token].
  // With record_blocks: [positions, indexed layers, blocks per token], ascending and then -1.
  std::vector<std::int32_t> blocks;
  // With trace_layers: [positions, layers] hashes of the residual after each layer, or 0 in a reused prefix.
  // They are comparable within one build.
  std::vector<std::uint64_t> layer_hashes;

  // Unlike the above, these depend on the engine and on the other requests.
  std::int64_t reused_tokens = 0;  // Of the prompt, found in the cache.
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_tokens = 0;
  double prompt_seconds = 0;  // From submission until the first token.
  double decode_seconds = 0;  // From then until the last.

  // For a stop string that the caller has found: what the request would have given with `count` as its
  // max_tokens, however far it had run. The counts and times just above stay.
  [[nodiscard]] Completion cut(std::int64_t count) const;
};

// Only `numerics` changes a bit.
struct EngineOptions {
  // The most requests in a step, up to 512. Zero means 64 on the CPU, and on a GPU 512 unless memory is
  // short.
  std::int64_t max_streams = 0;
  // The most tokens in a step, which bounds the memory for activations. Zero means 512 on the CPU, and on a
  // GPU up to 8,192, as memory allows.
  std::int64_t chunk = 0;
  // Room in the cache, rounded up to whole pages. With zero it grows to what the requests need, within 80% of
  // a GPU's free memory or half of the host's.
  std::int64_t cache_tokens = 0;
  std::int64_t page_size = 64;  // A multiple of 16, up to 4,096. Prefixes are shared in whole pages.
  bool reuse_prefixes = true;   // A model with recurrent layers saves states for it.
  // How long a prompt that arrives may hold up the requests that decode, in seconds, as estimated for an
  // H100. Zero sets no bound.
  double max_stall = 0.1;
  // Queues steps early, pads decoding steps to a few shapes, and on a GPU replays a graph for each. By
  // default, on a GPU only.
  std::optional<bool> graphs;
  // The most tokens to guess for a request in each step, up to 16: with `draft_model`, which must be on the
  // same device, or with `draft_head`, or else by looking up the request's own n-grams.
  std::int64_t draft_tokens = 0;
  std::optional<Model> draft_model;
  // These two are for checking the promise.
  std::optional<std::uint64_t> shuffle_pages;  // The seed of the order in which pages are handed out.
  bool trace_layers = false;
  // Called before each op, so that a long step can be abandoned.
  std::function<void()> poll;
  int numerics = kNumericsVersion;

  bool draft_head = false;  // The model must have been loaded with it.
  // Guesses only as many of draft_tokens as should pay on an H100, for the batch and for how often each
  // request's guesses were right.
  bool adapt_drafts = false;
  // Whether ranks divide the cache of latent attention by position, which gives room and costs time. By
  // default they do if a whole one could not hold cache_tokens, or without that a full context.
  std::optional<bool> divide_cache;
};

struct EngineStats {
  std::int64_t steps = 0;
  std::int64_t early_steps = 0;   // Those that were queued before the results of the one before had arrived.
  std::int64_t most_streams = 0;  // In one step.
  std::int64_t graph_captures = 0;
  std::int64_t graph_replays = 0;
  std::int64_t preemptions = 0;  // How often a request gave up its pages, to be recomputed later.
  std::int64_t running = 0;      // Requests that hold pages.
  std::int64_t waiting = 0;
  std::int64_t cache_tokens = 0;
  std::int64_t used_tokens = 0;   // Of those, in pages that running requests hold.
  std::int64_t saved_states = 0;  // Recurrent states from which a prompt could go on.
  // The most tokens of prompt and completion that both the context and the cache could now hold.
  std::int64_t max_length = 0;
  std::size_t cache_bytes = 0;
  std::size_t working_bytes = 0;  // On the device, beyond the weights and the cache.
  std::map<std::string, std::vector<std::string>> variants;  // For each op, those that ran.
};

using RequestId = std::int64_t;

// What one step did for a request.
struct Progress {
  RequestId id;
  std::vector<Token> tokens;             // The new ones.
  std::optional<Completion> completion;  // If it has ended.
  // As in Completion, for the new tokens.
  std::vector<float> logprobs;
  std::vector<float> sampled_logprobs;
  std::vector<TopTokens> top_logprobs;
  // Only in a request's first Progress.
  std::vector<float> prompt_logprobs;
  std::vector<TopTokens> prompt_top_logprobs;
};

// For one thread at a time. Several engines may share a model, and each has a stream of its own.
class Engine {
 public:
  explicit Engine(const Model& model, EngineOptions options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // Throws InvalidArgument if submit() would: for bad settings or tokens, or for a request that is too long
  // for the context or the cache.
  void check(const Request& request) const;
  RequestId submit(Request request);
  // What the request had reached; nothing if it has ended.
  std::optional<Completion> cancel(RequestId id);
  [[nodiscard]] bool idle() const;

  // Finishes one step. On a GPU it has started the next before it returns, so the caller's own work overlaps
  // with that. If `poll` throws, the requests stay and a later call goes on with the same bits. If on_logits
  // throws, its request is dropped. If every request lacks a mask, it returns nothing within a millisecond.
  std::vector<Progress> step();

  // Submits all of the requests or none, and steps until they have ended. The engine must be idle, and is
  // idle again if this throws.
  std::vector<Completion> complete(std::vector<Request> requests);

  [[nodiscard]] EngineStats stats() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace samebits
