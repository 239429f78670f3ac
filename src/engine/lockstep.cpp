#include "engine/lockstep.hpp"

#include <exception>
#include <map>
#include <tuple>
#include <utility>

#include "checkpoint/json.hpp"
#include "core/refuse.hpp"
#include "runtime/links.hpp"

namespace samebits {
namespace {

enum class Call : std::uint8_t { load, make_engine, step, submit, cancel, drop };

// What the other ranks need of each struct. A new field stops these from compiling, until it is thought of.
auto told(LoadOptions& options) {
  auto& [device, quant, copy_weights, fault, on_progress, cache, draft_head, ranks] = options;
  return std::tie(quant, copy_weights, fault, cache, draft_head);
}

auto told(EngineOptions& options) {
  auto& [streams, chunk, cache_tokens, page_size, reuse, stall, graphs, drafts, draft_model, shuffle, trace,
         poll, numerics, head, adapts, divides] = options;
  return std::tie(streams, chunk, cache_tokens, page_size, reuse, stall, graphs, drafts, shuffle, trace,
                  numerics, head, adapts, divides);
}

auto told(Request& request) {
  auto& [prompt, forced, max_tokens, stops, sampling, hashes, experts, blocks, on_logits, top, scores, masks,
         salt] = request;
  auto& [temperature, top_k, top_p, seed, min_p, repetition, presence, frequency, bias] = sampling;
  return std::tie(prompt, forced, max_tokens, stops, experts, blocks, top, scores, salt, temperature, top_k,
                  top_p, seed, min_p, repetition, presence, frequency, bias);
}

template <class Value>
Json written(const Value& value) {
  return value;
}
template <class Value>
Json written(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}
template <class Value>
void read(const Json& json, Value& value) {
  json.get_to(value);
}
template <class Value>
void read(const Json& json, std::optional<Value>& value) {
  if (!json.is_null()) value = json.get<Value>();
}

template <class Struct>
Json fields_of(Struct value) {
  return std::apply([](const auto&... fields) { return Json::array({written(fields)...}); }, told(value));
}

template <class Struct>
Struct from_fields(const Json& json) {
  Struct value;
  std::size_t index = 0;
  std::apply([&](auto&... fields) { (read(json.at(index++), fields), ...); }, told(value));
  return value;
}

template <class... Arguments>
std::vector<std::uint8_t> message(Call call, Lockstep::Id id, const Arguments&... arguments) {
  return Json::to_msgpack(Json::array({call, id, written(arguments)...}));
}

class Follower {
 public:
  explicit Follower(std::shared_ptr<Lockstep> lockstep) : lockstep_(std::move(lockstep)) {}

  void take(const Json& call) {
    const Lockstep::Id id = call.at(1);
    switch (call.at(0).get<Call>()) {
      case Call::load:
        return load(id, call.at(2).get<std::string>(), from_fields<LoadOptions>(call.at(3)));
      case Call::make_engine: {
        auto options = from_fields<EngineOptions>(call.at(4));
        if (!call.at(3).is_null()) options.draft_model = models_.at(call.at(3));
        engines_.try_emplace(id, models_.at(call.at(2)), std::move(options));
        break;
      }
      case Call::step:
        engines_.at(id).step();
        break;
      case Call::submit: {
        auto request = from_fields<Request>(call.at(2));
        request.hash_logits = false;
        if (call.at(3).get<bool>()) request.masks.emplace();
        engines_.at(id).submit(std::move(request));
        break;
      }
      case Call::cancel:
        engines_.at(id).cancel(call.at(2));
        break;
      case Call::drop:
        engines_.erase(id);
        models_.erase(id);
    }
  }

 private:
  void load(Lockstep::Id id, const std::string& folder, LoadOptions options) try {
    options.device = lockstep_->ranks().membership().device;
    options.ranks = lockstep_;
    models_.try_emplace(id, folder, options);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): rank 0 has the same one, and reports it.
  }

  std::shared_ptr<Lockstep> lockstep_;
  std::map<Lockstep::Id, Model> models_;
  std::map<Lockstep::Id, Engine> engines_;
};

}  // namespace

Lockstep::Lockstep(Membership membership, std::vector<Link> links)
    : ranks_(std::move(membership), std::move(links)) {}

Lockstep::Id Lockstep::load(const std::filesystem::path& folder, const LoadOptions& options,
                            const Body& body) {
  const Id id = next_id_++;
  std::exception_ptr refusal;
  together(message(Call::load, id, std::filesystem::absolute(folder).string(), fields_of(options)), [&] {
    try {
      body();
    } catch (const Error&) {
      refusal = std::current_exception();
    }
  });
  if (refusal) std::rethrow_exception(refusal);
  return id;
}

Lockstep::Id Lockstep::make_engine(Id model, std::optional<Id> draft_model, const EngineOptions& options,
                                   const Body& body) {
  const Id id = next_id_++;
  together(message(Call::make_engine, id, model, draft_model, fields_of(options)), body);
  return id;
}

void Lockstep::step(Id engine, const Body& body) {
  ranks_.size() == 1 ? body() : together(message(Call::step, engine), body);
}

void Lockstep::submit(Id engine, const Request& request) {
  if (leads()) post(message(Call::submit, engine, fields_of(request), request.masks.has_value()));
}

void Lockstep::cancel(Id engine, RequestId request) {
  if (leads()) post(message(Call::cancel, engine, request));
}

void Lockstep::drop(Id model_or_engine) noexcept try {
  if (!leads()) return;
  post(message(Call::drop, model_or_engine));
  if (const std::unique_lock turn(turn_, std::try_to_lock); turn && !in_body_) flush();
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): ranks that have ended hold nothing.
}

void Lockstep::post(std::vector<std::uint8_t> call) {
  const std::scoped_lock lock(outbox_mutex_);
  if (!ranks_.has_failed()) outbox_.push_back(std::move(call));
}

void Lockstep::flush() {
  std::unique_lock lock(outbox_mutex_);
  std::vector<std::vector<std::uint8_t>> calls = std::exchange(outbox_, {});
  lock.unlock();
  for (std::vector<std::uint8_t>& call : calls) ranks_.take_from_first(call);
}

void Lockstep::together(std::vector<std::uint8_t> call, const Body& body) {
  if (!leads()) return body();
  ranks_.require_alive();  // In a forked process, the lock may be held for ever.
  const std::scoped_lock turn(turn_);
  ranks_.require_alive();
  if (in_body_) refuse("ranks cannot be used from a callback while they load a model");
  try {
    in_body_ = true;
    post(std::move(call));
    flush();
    body();
    in_body_ = false;
  } catch (const std::exception& error) {
    const bool is_effect = ranks_.has_failed();
    ranks_.fail(dynamic_cast<const Error*>(&error) != nullptr ? error.what()
                                                              : "it was interrupted, or ran out of memory");
    if (is_effect) ranks_.require_alive();
    throw;
  }
}

void follow(const std::shared_ptr<Lockstep>& lockstep) {
  const Ranks& ranks = lockstep->ranks();
  Follower follower(lockstep);
  try {
    for (std::vector<std::uint8_t> call;;) {
      ranks.take_from_first(call);
      follower.take(Json::from_msgpack(call));
    }
  } catch (const std::exception& error) {
    if (ranks.has_failed()) return;
    ranks.fail(error.what());
    throw;
  }
}

}  // namespace samebits
