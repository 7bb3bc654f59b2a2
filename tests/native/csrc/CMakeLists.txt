cmake_minimum_required(VERSION 3.20)
project(qops_kernel_test CXX)

option(QOPS_SHARED "Build the kernels as a shared library" OFF)
add_subdirectory(../../../qops/native/csrc qops_native)

add_executable(kernel_test kernel_test.cpp)
target_include_directories(kernel_test PRIVATE ../../../qops/native/csrc/kernels)
target_compile_features(kernel_test PRIVATE cxx_std_17)
target_compile_options(kernel_test PRIVATE -O1 -ffp-contract=off -Wall -Wextra)
target_link_libraries(kernel_test qops_native pthread)
