#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <chrono>

#include "bench/commands.hpp"
#include "bench/sweep.hpp"
#include "core/refuse.hpp"
#include "core/text_file.hpp"

namespace samebits::bench {
namespace {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

TuningTable open_table(const std::filesystem::path& file, const std::string& card) {
  if (std::error_code error; !std::filesystem::exists(file, error)) return TuningTable(card);
  TuningTable table = TuningTable::parse(read_text_file(file), file.string());
  if (table.card() != card)
    refuse("{} was swept on {}, and this card is {}: name another file", file.string(), table.card(), card);
  return table;
}

std::string line_of(const SweptCase& one) {
  std::string text;
  for (const std::string& failure : one.failures)
    text += fmt::format("{:<38} FAILED: {}\n", one.name, failure);
  if (one.finalists.empty()) return text;
  const auto& [variant, timing] = one.finalists[0];
  return text + fmt::format("{:<38} {:<22} {:>8.2f} us{}{}\n", one.name, variant, timing.us,
                            one.noise == Noise::quiet ? "" : "  ",
                            one.noise == Noise::quiet ? "" : to_string(one.noise));
}

Json json_of(const SweptCase& one) {
  const auto times = [](const std::vector<VariantTiming>& timings) {
    Json by_variant = Json::object();
    for (const auto& [variant, timing] : timings) by_variant[std::string(variant)] = timing.us;
    return by_variant;
  };
  return {{"case", one.name},
          {"winner", one.finalists.empty() ? Json() : Json(one.finalists[0].variant)},
          {"noise", to_string(one.noise)},
          {"finalists_us", times(one.finalists)},
          {"screened_us", times(one.screened)},
          {"failures", one.failures}};
}

int report(const Options& options, const std::vector<SweptCase>& swept, std::size_t all_cases, double seconds,
           std::ostream& out) {
  const auto failed =
      std::ranges::count_if(swept, [](const SweptCase& one) { return !one.failures.empty(); });
  const std::vector<NeverWins> losers = never_winning(swept);
  if (options.json) {
    Json json{{"filtered", swept.size() < all_cases},
              {"cases", Json::array()},
              {"never_wins", Json::array()},
              {"failed", failed},
              {"seconds", seconds}};
    for (const SweptCase& one : swept) json["cases"].push_back(json_of(one));
    for (const NeverWins& one : losers) {
      json["never_wins"].push_back({{"op", one.op},
                                    {"variant", one.variant},
                                    {"nearest", one.nearest},
                                    {"nearest_case", one.nearest_case}});
    }
    out << json.dump(2) << '\n';
  } else {
    out << '\n';
    for (const NeverWins& one : losers) {
      out << fmt::format("never wins: {} {}, at best {:.2f}x the fastest time, at {}\n", one.op, one.variant,
                         one.nearest, one.nearest_case);
    }
    const auto noisy = std::ranges::count(swept, Noise::noisy, &SweptCase::noise);
    const auto repeated = noisy + std::ranges::count(swept, Noise::repeated, &SweptCase::noise);
    out << fmt::format("{} of {} cases swept in {:.0f} s: {} repeated, {} still noisy, {} failed\n",
                       swept.size(), all_cases, seconds, repeated, noisy, failed);
  }
  return failed > 0 ? 1 : 0;
}

}  // namespace

int run_sweep(const Options& options, const std::vector<Case>& cases, const Machine& machine,
              std::ostream& out) {
  constexpr double kSecondsBetweenSaves = 2;
  const Clock::time_point start = Clock::now();
  TuningTable table = open_table(options.table, machine.card);
  CaseTable timings = options.out.empty() ? CaseTable() : CaseTable::open(options.out, "screening_launches");
  const std::vector<Case> chosen = cases_to_sweep(cases, options.filter, table, machine.pools);

  // Saving as it goes, a sweep that is cut short keeps what it found.
  Clock::time_point saved;
  const auto save = [&] {
    if (!options.out.empty()) write_text_file(options.out, timings.text());
    write_text_file(options.table, table.text());
    saved = Clock::now();
  };
  save();
  std::vector<SweptCase> swept;
  for (const Case& one : chosen) {
    try {
      swept.push_back(sweep(machine.timer, one.name, one.set_up(machine.pools)));
    } catch (const DeviceError& error) {
      save();
      throw DeviceError(fmt::format("{}: {}", one.name, error.what()));
    }
    const SweptCase& last = swept.back();
    if (last.key && !last.finalists.empty()) table.set(*last.key, last.finalists[0].variant);
    timings.put(last.row());
    if (!options.json) out << line_of(last) << std::flush;
    if (seconds_since(saved) > kSecondsBetweenSaves) save();
  }
  save();
  return report(options, swept, cases.size(), seconds_since(start), out);
}

}  // namespace samebits::bench
