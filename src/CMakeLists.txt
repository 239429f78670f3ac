samebits_glob_sources(sources)
add_library(samebits STATIC ${sources})
add_library(samebits::samebits ALIAS samebits)
samebits_embed_text(samebits kH100TuningTable core/tuning_h100.txt)
samebits_embed_text(samebits kPortableTuningTable core/tuning_portable.txt)
list(JOIN SAMEBITS_PORTABLE_ARCHITECTURES "," capabilities)
set_source_files_properties(core/hardware.cpp PROPERTIES COMPILE_DEFINITIONS SAMEBITS_PORTABLE_CAPABILITIES=${capabilities})
target_include_directories(samebits PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(samebits PRIVATE samebits_flags fmt::fmt nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX
                                       OpenSSL::Crypto)
if(SAMEBITS_HAS_CUDA)
  target_link_libraries(samebits PUBLIC CUDA::cudart_static)
  # The contract's resource gate reads what ptxas says of each kernel.
  target_compile_options(samebits PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v>)
  set_property(TARGET samebits PROPERTY CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/cmake/keep-ptxas-report.sh
                                        ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()
