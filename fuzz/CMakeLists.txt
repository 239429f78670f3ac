# A project of its own, for Clang: the parsers alone, under libFuzzer, ASan and UBSan. scripts/fuzz builds it.
cmake_minimum_required(VERSION 3.25)
project(samebits_fuzz LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

# Reading a config makes a blueprint, so the layers come along.
file(GLOB_RECURSE parsers CONFIGURE_DEPENDS ../src/checkpoint/*.cpp ../src/formats/*.cpp ../src/layers/*.cpp
     ../src/models/*.cpp)
set(core device float_environment gpu_absent matrix tensor text_file tuning_table)
list(TRANSFORM core REPLACE ".+" "../src/core/\\0.cpp")
add_executable(samebits-fuzz libfuzzer.cpp ${parsers} ${core})
include(../cmake/Architectures.cmake)
target_include_directories(samebits-fuzz PRIVATE ../include ../src)
target_compile_definitions(samebits-fuzz PRIVATE SAMEBITS_HAS_CUDA=0 _GLIBCXX_ASSERTIONS)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(samebits-fuzz PRIVATE -O1 -gline-tables-only -ffunction-sections ${sanitizers}
                       -fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/libraries.txt)
# No parser runs a layer, so the ops are left out. A call to one would crash, and so be found.
target_link_options(samebits-fuzz PRIVATE -no-pie LINKER:--gc-sections,-z,start-stop-gc,--unresolved-symbols=ignore-all ${sanitizers})
target_link_libraries(samebits-fuzz PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
