# CMAKE_PREFIX_PATH is ExecuTorch's package, and QOPS_DIR the folder that holds qops's.
cmake_minimum_required(VERSION 3.28)
project(upscale CXX)

set(QOPS_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../../.. CACHE PATH "A checkout, or site-packages")
find_package(executorch CONFIG REQUIRED)
add_subdirectory(${QOPS_DIR}/partition/csrc qops)

add_executable(upscale upscale.cpp)
target_link_libraries(upscale PRIVATE qops::delegate executorch::backend_xnnpack
                                      executorch::kernels_optimized executorch::kernels_quantized)
