// An op needs no public header, C struct or binding to be run by a layer, checked and swept.
#include "bench/fake_machine.hpp"
#include "bench/sweep.hpp"
#include "core/dispatch.hpp"
#include "harness/accuracy.hpp"
#include "harness/contract.hpp"
#include "reference/activation.hpp"
#include "runtime/executor.hpp"
#include "samebits/activation.hpp"

namespace samebits {

// The library defines these, and this file sees no OpTraits for them.
extern template Plan plan(const SwiGlu&, const Launch&);
extern template Plan run(const SwiGlu&, const Launch&);
extern template std::vector<std::string_view> variants(const SwiGlu&, int);

namespace {

// out = silu(x) * x. It borrows SwiGlu's checks and kernels.
struct SelfGate {
  static constexpr std::string_view kName = "self_gate";

  TensorView x;
  TensorView out;
};

SwiGlu as_swiglu(const SelfGate& op) { return {op.x, op.x, op.out}; }

void launch_swiglu(const SelfGate& op, const Launch& launch) {
  run(as_swiglu(op), {.stream = launch.stream, .max_sms = launch.max_sms});
}

constexpr Variant<SelfGate> kVariants[] = {{"swiglu", launch_swiglu}};

}  // namespace

template <>
struct OpTraits<SelfGate> {
  static Device check(const SelfGate& op) { return plan(as_swiglu(op)).device; }
  static bool is_empty(const SelfGate& op) { return op.out.elements() == 0; }
  static void twin(const SelfGate& op) { launch_swiglu(op, {}); }
  static std::span<const Variant<SelfGate>> kernels() { return kVariants; }
  static TuningKey key(const SelfGate& op) {
    return {SelfGate::kName, leading_rows(op.x), {{{"width", op.x.shape[-1]}}}};
  }
};

namespace contract {
namespace {

using enum DType;

void take_gelu(SelfGate op, Session& session) {
  session.run(SwiGlu{op.x, op.x, op.out, {Activation::Kind::gelu}});
}

Spec self_gate_spec() {
  const auto expectations = [](const Views& v) {
    const auto exact = reference::activate({}, values_of(v["x"]), values_of(v["x"]));
    return std::vector<Expectation>{{"out", exact, relative_bound(exact, 6 * kF32Roundoff)}};
  };
  const auto bind = [](const Views& v) { return SelfGate{v["x"], v["out"]}; };
  const Case shape{.name = "m5_i8",
                   .operands = {input("x", bf16, {5, 8}).by_row(), output("out", f32, {5, 8}).by_row()},
                   .bind = bind,
                   .reference = expectations};
  return {SelfGate::kName, {shape}, {{"gelu for silu", Gate::accuracy, shape.name, take_gelu}}};
}

TEST(InternalOp, IsRunByAnExecutor) {
  const Tensor x = testing::from_values(f32, {1, 2}, {0, 32});
  const Tensor out(f32, {1, 2});
  Executor execute(Device::cpu(), nullptr, kNumericsVersion);
  execute(SelfGate{x, out});
  EXPECT_EQ(values_of(out), (std::vector<double>{0, 1024}));
  EXPECT_EQ(execute.variants(), (Executor::Variants{{"self_gate", "twin"}}));
}

TEST(InternalOp, IsCheckedByTheContract) {
  Report report = run_contract({self_gate_spec()}, {.filter = "self_gate"});
  EXPECT_TRUE(report.passed()) << as_text(report);
  EXPECT_EQ(report.tally(Gate::accuracy).passed, 1);
  const auto control = std::ranges::find(report.controls, Gate::accuracy, &Control::gate);
  ASSERT_NE(control, report.controls.end());
  EXPECT_EQ(control->outcome, Control::Outcome::red);
}

TEST(InternalOp, IsSwept) {
  bench::Pools pools = testing::cpu_pools();
  const SelfGate op{pools.random(bf16, {4, 8})[0], pools.scratch(bf16, {4, 8})[0]};
  const bench::Problem problem =
      bench::make_problem(pools, {}, {.bytes = 128}, {.written = {op.out}}, [=](int) { return op; });
  testing::FakeTimer timer;
  const bench::SweptCase swept = bench::sweep(timer, "self_gate/m4_i8", problem);
  ASSERT_TRUE(swept.key);
  EXPECT_EQ(swept.key->op, "self_gate");
  EXPECT_EQ(swept.finalists.size(), 1);
}

}  // namespace
}  // namespace contract
}  // namespace samebits
