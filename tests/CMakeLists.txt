samebits_glob_sources(sources)
add_executable(samebits-tests ${sources})
target_include_directories(samebits-tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
# Tests wait on the compiler far longer than they run.
target_compile_options(samebits-tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
target_link_libraries(samebits-tests PRIVATE samebits_bench samebits_contract nlohmann_json::nlohmann_json
                                             OpenMP::OpenMP_CXX GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(samebits-tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} DISCOVERY_MODE PRE_TEST)
