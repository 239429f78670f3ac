samebits_glob_sources(sources)
add_library(samebits STATIC ${sources})
add_library(samebits::samebits ALIAS samebits)
target_include_directories(samebits PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(samebits PRIVATE samebits_flags fmt::fmt nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX
                                       OpenSSL::Crypto)
if(SAMEBITS_HAS_CUDA)
  target_link_libraries(samebits PUBLIC CUDA::cudart_static)
endif()
