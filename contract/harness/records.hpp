// The files in contract/records/, and what ptxas said of this build. The program carries copies of them.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace samebits::contract {

namespace embedded {
extern const std::string_view kHashes;
extern const std::string_view kResources;
extern const std::string_view kPtxasReport;
extern const std::string_view kToolchain;  // Such as "nvcc 13.0.88". Empty without CUDA.
}  // namespace embedded

// A record file is a JSON object of sections, each an object of strings.
using Section = std::map<std::string, std::string>;
using Record = std::map<std::string, Section>;

Record parse_record(std::string_view json);
// Refuses a path that write_record() could not write, so that a long run is not wasted.
void require_writable(const std::filesystem::path& path);
void write_record(const Record& record, const std::filesystem::path& path);

}  // namespace samebits::contract
