file(GLOB sources CONFIGURE_DEPENDS *.cpp families/*/*.cpp)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.cpp)
if(SAMEBITS_HAS_CUDA)
  list(APPEND sources gpu/data.cu gpu/timer.cpp)
  set_source_files_properties(gpu/data.cu PROPERTIES COMPILE_OPTIONS "${portable_targets}")
endif()

# Objects, not an archive: nothing refers to a family, which registers itself.
add_library(samebits_bench OBJECT ${sources})
samebits_embed_text(samebits_bench kBenchPeers peers.csv)
target_include_directories(samebits_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(samebits_bench PRIVATE SAMEBITS_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(samebits_bench PUBLIC samebits samebits_contract samebits_flags fmt::fmt
                                            nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_executable(samebits-bench main.cpp)
target_link_libraries(samebits-bench PRIVATE samebits_bench CLI11::CLI11)
# To run on another machine, it needs only the shared libraries which that one lacks, in its own folder.
set_target_properties(samebits-bench PROPERTIES BUILD_RPATH $ORIGIN)
# The host code here is never what is timed.
target_compile_options(samebits_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
target_compile_options(samebits-bench PRIVATE -O0)
