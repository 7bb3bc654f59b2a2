# An app as the manual describes it.
cmake_minimum_required(VERSION 3.28)
project(qops_app CXX)

find_package(executorch CONFIG REQUIRED)
add_subdirectory(${QOPS_DIR}/partition/csrc qops)
add_executable(app app.cpp)
target_link_libraries(app PRIVATE qops::delegate executorch::kernels_optimized)
