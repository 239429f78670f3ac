// All that an op registers. docs/adding-a-kernel.md walks through one.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/case.hpp"
#include "harness/session.hpp"

namespace samebits::contract {

enum class Gate : std::uint8_t { bits, hashes, replacement, accuracy, invariance, memory, graphs, resources };
inline constexpr std::array<std::string_view, 8> kGateNames{
    "bits", "hashes", "replacement", "accuracy", "invariance", "memory", "graphs", "resources"};
constexpr std::string_view name_of(Gate gate) { return kGateNames.at(static_cast<std::size_t>(gate)); }

// Another way to carry out a call. It queues its work on the session, on whichever device that has.
class Routine {
 public:
  template <class Op>
  Routine(void (*body)(Op, Session&))  // NOLINT(google-explicit-constructor)
      : body_([body](const Call& call, Session& session) { body(call.as<Op>(), session); }) {}

  void operator()(const Call& call, Session& session) const { body_(call, session); }

 private:
  std::function<void(const Call&, Session&)> body_;
};

// A wrong kernel, which must turn `gate` red on one case.
struct Fault {
  std::string name;
  Gate gate;
  std::string case_name;
  Routine routine;
  bool needs_gpu = false;  // It is a kernel of its own, for Hopper.
};

// A kernel that is not shipped, and that shipped variants replace: they are held to its bits.
struct Baseline {
  std::string name;
  std::string replaced_by;  // The start of their names. Empty: every variant, and the twin.
  Routine routine;
  bool needs_gpu = false;
  bool (*takes)(const Case&) = nullptr;  // Null: every case that the twin computes whole.
};

// What an op multiplies on tensor cores. That decides on which GPUs its twin gives the kernels' bits.
enum class Products : std::uint8_t { none, sixteen_bit, fp8 };

struct Spec {
  std::string_view op;
  std::vector<Case> cases;
  std::vector<Fault> faults;
  std::vector<Baseline> baselines;
  Products products = Products::none;
  int since = 1;  // The numerics version in which its order began, under which its hashes are recorded.
  bool had_earlier_order = false;   // Its cases then run in the version before, too.
  std::vector<Case> earlier_cases;  // In their place, if that version takes other arguments.
  bool is_superseded = false;       // It is that run, which has no faults or baselines of its own.

  [[nodiscard]] std::string title() const {
    return std::string(op) + (is_superseded ? "@" + std::to_string(since) : "");
  }
};

}  // namespace samebits::contract
