#pragma once

#include <any>
#include <string_view>
#include <vector>

#include "samebits/op.hpp"

namespace samebits::contract {

// Any op with its arguments, so that the gates are written once.
class Call {
 public:
  template <class Op>
  requires requires { Op::kName; }
  Call(const Op& op)  // NOLINT(google-explicit-constructor)
      : op_(op),
        plan_([](const Call& call, const Launch& launch) { return samebits::plan(call.as<Op>(), launch); }),
        run_([](const Call& call, const Launch& launch) { return samebits::run(call.as<Op>(), launch); }),
        variants_([](const Call& call) { return samebits::variants(call.as<Op>(), call.numerics_); }) {}

  template <class Op>
  [[nodiscard]] const Op& as() const {
    return std::any_cast<const Op&>(op_);
  }
  [[nodiscard]] Plan plan(const Launch& launch = {}) const { return plan_(*this, in_own_version(launch)); }
  void run(const Launch& launch = {}) const { run_(*this, in_own_version(launch)); }
  [[nodiscard]] std::vector<std::string_view> variants() const { return variants_(*this); }

  void set_numerics(int version) { numerics_ = version; }

 private:
  [[nodiscard]] Launch in_own_version(Launch launch) const {
    launch.numerics = numerics_;
    return launch;
  }

  std::any op_;
  int numerics_ = kNumericsVersion;
  Plan (*plan_)(const Call&, const Launch&);
  Plan (*run_)(const Call&, const Launch&);
  std::vector<std::string_view> (*variants_)(const Call&);
};

}  // namespace samebits::contract
