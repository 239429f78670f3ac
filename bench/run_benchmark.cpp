#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "bench/commands.hpp"
#include "bench/comparison.hpp"
#include "bench/cublaslt.hpp"
#include "bench/model_bench.hpp"
#include "core/refuse.hpp"
#include "core/text_file.hpp"
#include "samebits/tuning.hpp"

namespace samebits::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kLine = "{:<43} {:<22} {:>8} {:>6} {:>5} {:>7} {:>5} {:>7} {:>9}{}\n";

constexpr std::string_view kModelLine = "{:<61} {:>10} {:>6} {:>9} {:>5} {:>10} {:>9} {:>8}\n";

std::string heading_of(const Case& one) {
  if (one.model) {
    return fmt::format(kModelLine, "case", "us", "spread", "tokens/s", "limit", "working GB", "other GB",
                       "host GB");
  }
  return fmt::format(kLine, "case", "variant", "us", "spread", "TB/s", "TFLOP/s", "limit", "vs peer",
                     "cuBLASLt", "");
}

std::string gigabytes(std::size_t bytes) { return fmt::format("{:.2f}", static_cast<double>(bytes) / 1e9); }

std::string model_lines_of(const Measurement& one, const ModelFigures& model) {
  std::string text = fmt::format(
      kModelLine, one.name, fmt::format("{:.1f}", one.timing->us),
      fmt::format("{:.1f}%", 100 * one.timing->spread), fmt::format("{:.0f}", one.tokens_per_second()),
      fmt::format("{:.0f}%", 100 * one.share_of_limit()), gigabytes(model.working_bytes),
      gigabytes(model.other_device_bytes), gigabytes(model.peak_host_bytes));
  if (model.collectives > 0)
    text += fmt::format("  {} collectives, in which a rank receives {} bytes\n", model.collectives,
                        model.received_bytes);
  for (const auto& [name, launches, us] : model.kernels)
    text += fmt::format("  {:>9.1f} us = {:>3} x {:>7.2f}  {}\n", us, launches, us / launches, name);
  return text;
}

std::string line_of(const Measurement& one) {
  if (!one.timing) return fmt::format("{:<43} {:<22} FAILED: {}\n", one.name, one.variant, one.failure);
  if (one.model) return model_lines_of(one, *one.model);
  const std::optional<Peer> peer = peer_of(recorded_peers(), one.name);
  return fmt::format(kLine, one.name, one.variant, fmt::format("{:.2f}", one.timing->us),
                     fmt::format("{:.1f}%", 100 * one.timing->spread),
                     fmt::format("{:.2f}", one.terabytes_per_second()),
                     one.work.flops > 0 ? fmt::format("{:.0f}", one.teraflops()) : "-",
                     fmt::format("{:.0f}%", 100 * one.share_of_limit()),
                     peer ? fmt::format("{:.2f}x", peer->us / one.timing->us) : "-",
                     one.control_us ? fmt::format("{:.2f}", *one.control_us) : "-",
                     control_is_off(recorded_peers(), one) ? " !" : "");
}

CaseTable::Row row_of(const Measurement& one, const std::string& card) {
  const auto number = [](double value) { return fmt::format("{:.3f}", value); };
  CaseTable::Row row{{"case", one.name},
                     {"us", number(one.timing->us)},
                     {"variant", std::string(one.variant)},
                     {"spread", number(one.timing->spread)},
                     {"cublaslt_us", one.control_us ? number(*one.control_us) : ""},
                     {"tb_per_s", one.model ? "" : number(one.terabytes_per_second())},
                     {"tflop_per_s", one.model ? "" : number(one.teraflops())},
                     {"share_of_limit", number(one.share_of_limit())},
                     {"family", one.family},
                     {"card", card}};
  if (!one.model) return row;
  row.insert(row.end(), {{"tokens_per_s", number(one.tokens_per_second())},
                         {"working_bytes", std::to_string(one.model->working_bytes)},
                         {"other_device_bytes", std::to_string(one.model->other_device_bytes)},
                         {"peak_host_bytes", std::to_string(one.model->peak_host_bytes)}});
  return row;
}

Json model_json_of(const Measurement& one, const ModelFigures& model) {
  Json json{{"case", one.name}, {"family", one.family}};
  if (!one.timing) {
    json["failure"] = one.failure;
    return json;
  }
  json.update({{"us", one.timing->us},
               {"spread", one.timing->spread},
               {"tokens_per_s", one.tokens_per_second()},
               {"share_of_limit", one.share_of_limit()},
               {"working_bytes", model.working_bytes},
               {"other_device_bytes", model.other_device_bytes},
               {"peak_host_bytes", model.peak_host_bytes}});
  if (model.collectives > 0)
    json.update({{"collectives", model.collectives}, {"received_bytes", model.received_bytes}});
  for (const auto& [name, launches, us] : model.kernels)
    json["kernels"].push_back({{"kernel", name}, {"launches", launches}, {"us", us}});
  return json;
}

Json json_of(const Measurement& one) {
  if (one.model) return model_json_of(one, *one.model);
  Json json{{"case", one.name},
            {"family", one.family},
            {"variant", one.variant},
            {"matches_twin", one.timing.has_value()}};
  if (!one.timing) return json;
  json["us"] = one.timing->us;
  json["spread"] = one.timing->spread;
  json["tb_per_s"] = one.terabytes_per_second();
  json["tflop_per_s"] = one.teraflops();
  json["share_of_limit"] = one.share_of_limit();
  if (one.control_us) json["cublaslt_us"] = *one.control_us;
  if (const std::optional<Peer> peer = peer_of(recorded_peers(), one.name)) {
    json["peer"] = peer->name;
    json["peer_us"] = peer->us;
  }
  return json;
}

Json json_of(const Ratios& ratios) {
  if (ratios.cases == 0) return nullptr;
  return {{"cases", ratios.cases},
          {"geometric_mean", ratios.geometric_mean},
          {"worst", ratios.worst},
          {"worst_case", ratios.worst_case}};
}

Json json_of(const FamilySummary& one) {
  return {{"family", one.family},
          {"peers", one.peers},
          {"against_peer", json_of(one.against_peer)},
          {"against_cublaslt", json_of(one.against_control)}};
}

template <class Item>
Json json_of(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(json_of(item));
  return list;
}

std::string summary_of(const FamilySummary& one) {
  std::string text;
  const auto add = [&](const Ratios& ratios, const std::string& against) {
    if (ratios.cases == 0) return;
    text += fmt::format("{:<13} {:.2f}x {} over {} cases; worst {:.2f}x at {}\n", one.family,
                        ratios.geometric_mean, against, ratios.cases, ratios.worst, ratios.worst_case);
  };
  add(one.against_peer, fmt::format("the recorded peer ({})", fmt::join(one.peers, " or ")));
  add(one.against_control, "cuBLASLt in this run");
  return text;
}

std::vector<std::string> warnings_about(const std::vector<FamilySummary>& families, const std::string& card) {
  std::vector<std::string> warnings;
  if (card != kPeersCard)
    warnings.push_back(fmt::format("the peers' times and the limits are those of an {}", kPeersCard));
  if (card != tuning_table_card())
    warnings.push_back("the tuning table was swept on another card: " + tuning_table_card());
  if (cublaslt_version().empty()) warnings.emplace_back("cuBLASLt was not found, so this run has no control");
  for (const FamilySummary& one : families) {
    if (one.controls_off == 0) continue;
    warnings.push_back(fmt::format(
        "{}: cuBLASLt is over 5% off its recorded time in {} of {} cases, and takes {:.2f}x that time on "
        "average",
        one.family, one.controls_off, one.control_drift.cases, 1 / one.control_drift.geometric_mean));
  }
  return warnings;
}

// Those that match the filter, and can take the variant if one is forced.
std::vector<Case> chosen_cases(const Options& options, const std::vector<Case>& cases, Pools& pools) {
  std::vector<Case> chosen = matching(cases, options.filter);
  if (options.variant.empty()) return chosen;
  const Case first = chosen[0];
  if (first.model) refuse("--variant cannot be forced on a whole model");
  std::erase_if(chosen, [&](const Case& one) {
    return one.model || std::ranges::count(one.set_up(pools).variants, options.variant) == 0;
  });
  if (chosen.empty()) {
    refuse("no case here can take the variant '{}'; {} takes {}", options.variant, first.name,
           fmt::join(first.set_up(pools).variants, ", "));
  }
  return chosen;
}

}  // namespace

int run_list(const Options& options, const std::vector<Case>& cases, Pools& pools, std::ostream& out) {
  Json list = Json::array();
  for (const Case& one : chosen_cases(options, cases, pools)) {
    const Problem problem = one.model ? Problem{.variants = {kModelVariant}, .default_variant = kModelVariant}
                                      : one.set_up(pools);
    list.push_back({{"case", one.name},
                    {"family", one.family},
                    {"variant", problem.default_variant},
                    {"variants", problem.variants}});
    if (!options.json) out << fmt::format("{:<43} {}\n", one.name, problem.default_variant);
  }
  if (options.json) out << Json{{"cases", list}}.dump(2) << '\n';
  return 0;
}

int run_benchmark(const Options& options, const std::vector<Case>& cases, const Machine& machine,
                  std::ostream& out) {
  const std::vector<Case> chosen = chosen_cases(options, cases, machine.pools);
  CaseTable results = options.out.empty() ? CaseTable() : CaseTable::open(options.out, "share_of_limit");
  if (!options.json) {
    out << fmt::format("{}, cuBLASLt {}\n", machine.card,
                       cublaslt_version().empty() ? "missing" : cublaslt_version());
  }
  ModelBench models(machine.device, options.profile, PlantedFault::none, machine.ranks);
  std::vector<Measurement> measurements;
  std::string heading;
  for (const Case& one : chosen) {
    if (!options.json && heading != heading_of(one)) out << (heading = heading_of(one));
    if (one.model) machine.pools.release();
    const Measurement& measured = measurements.emplace_back(
        one.model ? models.measure(one)
                  : measure(machine.timer, one, one.set_up(machine.pools), options.variant));
    if (!options.json) out << line_of(measured) << std::flush;
    if (measured.timing) {
      results.put(row_of(measured, machine.card));
    } else {
      results.erase(one.name);  // An older time would pass for this build's.
    }
    if (!options.out.empty()) write_text_file(options.out, results.text());
  }

  const std::vector<FamilySummary> families = summarize(recorded_peers(), measurements);
  const std::vector<std::string> warnings = warnings_about(families, machine.card);
  const auto failed = std::ranges::count_if(measurements, [](const Measurement& one) { return !one.timing; });
  if (options.json) {
    const Json report{{"card", machine.card},
                      {"cublaslt_version", cublaslt_version()},
                      {"filtered", chosen.size() < cases.size()},
                      {"cases", json_of(measurements)},
                      {"families", json_of(families)},
                      {"warnings", warnings},
                      {"failed", failed}};
    out << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
  } else {
    out << '\n';
    for (const FamilySummary& family : families) out << summary_of(family);
    for (const std::string& warning : warnings) out << "warning: " << warning << '\n';
    out << fmt::format("{} of {} cases ran, and {} failed\n", chosen.size(), cases.size(), failed);
  }
  return failed > 0 ? 1 : 0;
}

}  // namespace samebits::bench
