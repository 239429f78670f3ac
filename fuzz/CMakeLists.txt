# A project of its own, for Clang: the parsers alone, under libFuzzer, ASan and UBSan. scripts/fuzz builds it.
cmake_minimum_required(VERSION 3.25)
project(samebits_fuzz LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

set(parsers
    checkpoint/checkpoint checkpoint/config checkpoint/exl3_layout checkpoint/fp8_layout checkpoint/json
    checkpoint/header_entries checkpoint/mapped_file checkpoint/quantization checkpoint/safetensors
    core/device core/gpu_absent core/matrix core/tensor core/text_file core/tuning_table
    models/decoder_config models/hybrid_config)
list(TRANSFORM parsers REPLACE ".+" "../src/\\0.cpp")
add_executable(samebits-fuzz libfuzzer.cpp ${parsers})
target_include_directories(samebits-fuzz PRIVATE ../include ../src)
target_compile_definitions(samebits-fuzz PRIVATE SAMEBITS_HAS_CUDA=0 _GLIBCXX_ASSERTIONS)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
# Dropping unused functions drops their calls into the ops.
target_compile_options(samebits-fuzz PRIVATE -O1 -gline-tables-only -ffunction-sections ${sanitizers}
                       -fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/libraries.txt)
target_link_options(samebits-fuzz PRIVATE LINKER:--gc-sections,-z,start-stop-gc ${sanitizers})
target_link_libraries(samebits-fuzz PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
