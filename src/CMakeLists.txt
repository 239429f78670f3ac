samebits_glob_sources(sources)
add_library(samebits STATIC ${sources})
samebits_embed_text(samebits kH100TuningTable core/tuning_h100.txt)
samebits_embed_text(samebits kPortableTuningTable core/tuning_portable.txt)
list(JOIN SAMEBITS_PORTABLE_ARCHITECTURES "," capabilities)
set_source_files_properties(core/hardware.cpp PROPERTIES COMPILE_DEFINITIONS SAMEBITS_PORTABLE_CAPABILITIES=${capabilities})
set_source_files_properties(capi/boundary.cpp PROPERTIES COMPILE_DEFINITIONS SAMEBITS_VERSION="${PROJECT_VERSION}")
include(${PROJECT_SOURCE_DIR}/cmake/Architectures.cmake)
# It only copies fields, for every op, and takes far longer to compile at a higher level.
set_source_files_properties(capi/ops.cpp PROPERTIES COMPILE_OPTIONS -O1)
# Parsing these is a third of the time that the CPU backend takes to compile.
set(common algorithm array cmath filesystem functional map memory optional span string vector fmt/format.h)
list(TRANSFORM common REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
target_precompile_headers(samebits PRIVATE ${common})
target_include_directories(samebits PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(samebits PRIVATE samebits_flags fmt::fmt nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX
                                       OpenSSL::Crypto ${CMAKE_DL_LIBS})
if(SAMEBITS_HAS_CUDA)
  target_link_libraries(samebits PUBLIC CUDA::cudart_static)
  # The contract's resource gate reads what ptxas says of each kernel.
  target_compile_options(samebits PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v>)
  set_property(TARGET samebits PROPERTY CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/cmake/keep-ptxas-report.sh
                                        ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()
