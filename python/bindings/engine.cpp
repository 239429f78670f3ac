#include "samebits/engine.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstring>

#include "bindings.hpp"
#include "core/float_environment.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

using nb::arg;
using Tokens = std::vector<Token>;
using OnBytes = std::function<void(nb::bytes)>;

// Lets Ctrl-C through, without waiting for the GIL before every op.
std::function<void()> signal_poll() {
  using Clock = std::chrono::steady_clock;
  return [next = Clock::time_point()]() mutable {
    if (Clock::now() < next) return;
    const nb::gil_scoped_acquire gil;
    raise_pending_signal();
    next = Clock::now() + std::chrono::milliseconds(50);
  };
}

std::function<void(const TensorView&)> as_bytes(std::optional<OnBytes> on_bytes) {
  if (!on_bytes) return nullptr;
  return [deliver = std::move(*on_bytes)](const TensorView& rows) {
    const nb::gil_scoped_acquire gil;
    deliver(nb::bytes(rows.data, rows.span_bytes()));
  };
}

void make_sampling(Sampling* self, double temperature, std::int32_t top_k, double top_p, std::uint64_t seed,
                   double min_p, double repetition_penalty, double presence_penalty, double frequency_penalty,
                   const std::map<Token, double>& logit_bias) {
  new (self) Sampling{.temperature = nearest_float(temperature),
                      .top_k = top_k,
                      .top_p = nearest_float(top_p),
                      .seed = seed,
                      .min_p = nearest_float(min_p),
                      .repetition_penalty = nearest_float(repetition_penalty),
                      .presence_penalty = nearest_float(presence_penalty),
                      .frequency_penalty = nearest_float(frequency_penalty)};
  for (const auto& [token, bias] : logit_bias) self->logit_bias.emplace(token, nearest_float(bias));
}

void put_mask(const TokenMasks& masks, const nb::bytes& bytes) {
  TokenMasks::Mask mask(bytes.size() / sizeof(std::uint32_t));
  if (bytes.size() % sizeof(std::uint32_t) != 0)
    refuse("a mask must be whole 32-bit words, not {} bytes", bytes.size());
  if (!mask.empty()) std::memcpy(mask.data(), bytes.data(), bytes.size());
  masks.put(std::move(mask));
}

void make_request(Request* self, Tokens prompt, Tokens forced, std::int64_t max_tokens, Tokens stop_tokens,
                  const Sampling& sampling, bool hash_logits, bool record_experts, bool record_blocks,
                  std::optional<OnBytes> on_logits, std::int32_t top_logprobs, bool score_prompt,
                  std::optional<TokenMasks> masks, std::string cache_salt) {
  new (self) Request{.prompt = std::move(prompt),
                     .forced = std::move(forced),
                     .max_tokens = max_tokens,
                     .stop_tokens = std::move(stop_tokens),
                     .sampling = sampling,
                     .hash_logits = hash_logits,
                     .record_experts = record_experts,
                     .record_blocks = record_blocks,
                     .on_logits = as_bytes(std::move(on_logits)),
                     .top_logprobs = top_logprobs,
                     .score_prompt = score_prompt,
                     .masks = std::move(masks),
                     .cache_salt = std::move(cache_salt)};
}

void make_options(EngineOptions* self, std::int64_t max_streams, std::int64_t chunk,
                  std::int64_t cache_tokens, std::int64_t page_size, bool reuse_prefixes, double max_stall,
                  std::optional<bool> graphs, std::int64_t draft_tokens, std::optional<Model> draft_model,
                  std::optional<std::uint64_t> shuffle_pages, bool trace_layers, int numerics,
                  bool draft_head, bool adapt_drafts, std::optional<bool> divide_cache) {
  new (self) EngineOptions{.max_streams = max_streams,
                           .chunk = chunk,
                           .cache_tokens = cache_tokens,
                           .page_size = page_size,
                           .reuse_prefixes = reuse_prefixes,
                           .max_stall = max_stall,
                           .graphs = graphs,
                           .draft_tokens = draft_tokens,
                           .draft_model = std::move(draft_model),
                           .shuffle_pages = shuffle_pages,
                           .trace_layers = trace_layers,
                           .numerics = numerics,
                           .draft_head = draft_head,
                           .adapt_drafts = adapt_drafts,
                           .divide_cache = divide_cache};
}

void make_engine(Engine* self, const Model& model, EngineOptions options) {
  options.poll = signal_poll();
  const nb::gil_scoped_release unlocked;
  new (self) Engine(model, std::move(options));
}

// Python raises KeyboardInterrupt as a call returns, and would drop a returned list.
void step_into(Engine& engine, const nb::dict& mailboxes) {
  std::vector<Progress> step;
  {
    const nb::gil_scoped_release unlocked;
    step = engine.step();
  }
  for (Progress& progress : step) {
    const nb::object mailbox = mailboxes.attr("get")(progress.id);
    if (!mailbox.is_none()) mailbox.attr("append")(std::move(progress));
  }
}

void bind_inputs(const nb::module_& module) {
  const Sampling sampling;
  nb::class_<Sampling>(module, "Sampling")
      .def("__init__", make_sampling, nb::kw_only(), arg("temperature") = sampling.temperature,
           arg("top_k") = sampling.top_k, arg("top_p") = sampling.top_p, arg("seed") = sampling.seed,
           arg("min_p") = sampling.min_p, arg("repetition_penalty") = sampling.repetition_penalty,
           arg("presence_penalty") = sampling.presence_penalty,
           arg("frequency_penalty") = sampling.frequency_penalty, arg("logit_bias") = nb::dict());
  nb::class_<TokenMasks>(module, "TokenMasks").def(nb::init<>()).def("put", put_mask, arg("mask"));
  const Request request;
  nb::class_<Request>(module, "Request")
      .def("__init__", make_request, arg("prompt"), nb::kw_only(), arg("forced") = nb::tuple(),
           arg("max_tokens") = request.max_tokens, arg("stop_tokens") = nb::tuple(),
           arg("sampling") = sampling, arg("hash_logits") = request.hash_logits,
           arg("record_experts") = request.record_experts, arg("record_blocks") = request.record_blocks,
           arg("on_logits") = nb::none(), arg("top_logprobs") = request.top_logprobs,
           arg("score_prompt") = request.score_prompt, arg("masks") = nb::none(),
           arg("cache_salt") = request.cache_salt);
  const EngineOptions options;
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def("__init__", make_options, nb::kw_only(), arg("max_streams") = options.max_streams,
           arg("chunk") = options.chunk, arg("cache_tokens") = options.cache_tokens,
           arg("page_size") = options.page_size, arg("reuse_prefixes") = options.reuse_prefixes,
           arg("max_stall") = options.max_stall, arg("graphs") = nb::none(),
           arg("draft_tokens") = options.draft_tokens, arg("draft_model") = nb::none(),
           arg("shuffle_pages") = nb::none(), arg("trace_layers") = options.trace_layers,
           arg("numerics") = options.numerics, arg("draft_head") = options.draft_head,
           arg("adapt_drafts") = options.adapt_drafts, arg("divide_cache") = nb::none());
}

void bind_results(const nb::module_& module) {
  nb::enum_<Finish>(module, "Finish")
      .value("stop_token", Finish::stop_token)
      .value("max_tokens", Finish::max_tokens)
      .value("context_limit", Finish::context_limit)
      .value("invalid_logits", Finish::invalid_logits)
      .value("cancelled", Finish::cancelled)
      .value("stop_string", Finish::stop_string);
  nb::class_<Completion>(module, "Completion")
      .def_ro("tokens", &Completion::tokens)
      .def_ro("finish", &Completion::finish)
      .def_ro("logprobs", &Completion::logprobs)
      .def_ro("sampled_logprobs", &Completion::sampled_logprobs)
      .def_ro("top_logprobs", &Completion::top_logprobs)
      .def_ro("prompt_logprobs", &Completion::prompt_logprobs)
      .def_ro("prompt_top_logprobs", &Completion::prompt_top_logprobs)
      .def_ro("choices", &Completion::choices)
      .def_ro("logits_sha256", &Completion::logits_sha256)
      .def_ro("running_hashes", &Completion::running_hashes)
      .def_ro("experts", &Completion::experts)
      .def_ro("blocks", &Completion::blocks)
      .def_ro("layer_hashes", &Completion::layer_hashes)
      .def_ro("reused_tokens", &Completion::reused_tokens)
      .def_ro("drafted_tokens", &Completion::drafted_tokens)
      .def_ro("accepted_tokens", &Completion::accepted_tokens)
      .def_ro("prompt_seconds", &Completion::prompt_seconds)
      .def_ro("decode_seconds", &Completion::decode_seconds)
      .def("cut", &Completion::cut, arg("tokens"));
  nb::class_<Progress>(module, "Progress")
      .def_ro("id", &Progress::id)
      .def_ro("tokens", &Progress::tokens)
      .def_ro("logprobs", &Progress::logprobs)
      .def_ro("sampled_logprobs", &Progress::sampled_logprobs)
      .def_ro("top_logprobs", &Progress::top_logprobs)
      .def_ro("prompt_logprobs", &Progress::prompt_logprobs)
      .def_ro("prompt_top_logprobs", &Progress::prompt_top_logprobs)
      .def_ro("completion", &Progress::completion);
  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("steps", &EngineStats::steps)
      .def_ro("early_steps", &EngineStats::early_steps)
      .def_ro("most_streams", &EngineStats::most_streams)
      .def_ro("graph_captures", &EngineStats::graph_captures)
      .def_ro("graph_replays", &EngineStats::graph_replays)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("cache_tokens", &EngineStats::cache_tokens)
      .def_ro("running", &EngineStats::running)
      .def_ro("waiting", &EngineStats::waiting)
      .def_ro("used_tokens", &EngineStats::used_tokens)
      .def_ro("saved_states", &EngineStats::saved_states)
      .def_ro("max_length", &EngineStats::max_length)
      .def_ro("cache_bytes", &EngineStats::cache_bytes)
      .def_ro("working_bytes", &EngineStats::working_bytes)
      .def_ro("variants", &EngineStats::variants);
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_inputs(module);
  bind_results(module);
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Engine>(module, "Engine")
      .def("__init__", make_engine, arg("model"), arg("options") = EngineOptions())
      .def("check", &Engine::check, arg("request"))
      .def("submit", &Engine::submit, arg("request"))
      .def("cancel", &Engine::cancel, arg("id"))
      .def("idle", &Engine::idle)
      .def("step", &Engine::step, without_gil)
      .def("step_into", step_into, arg("mailboxes"))
      .def("complete", &Engine::complete, arg("requests"), without_gil)
      .def("stats", &Engine::stats);
}

}  // namespace samebits
