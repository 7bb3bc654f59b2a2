# TORCH_DIR is PyTorch's package or libtorch, and QOPS_DIR the folder that holds qops's.
cmake_minimum_required(VERSION 3.20)
project(upscale CXX)

set(QOPS_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../../.. CACHE PATH "A built checkout, or site-packages")

# By hand, since find_package(Torch) asks for the CUDA toolkit wherever PyTorch has CUDA.
add_executable(upscale upscale.cpp)
target_compile_features(upscale PRIVATE cxx_std_20)
target_include_directories(upscale PRIVATE ${TORCH_DIR}/include ${QOPS_DIR}/qops/native/csrc/include)
target_link_directories(upscale PRIVATE ${TORCH_DIR}/lib ${QOPS_DIR}/qops/native)
# The package needs libtorch.so, though this program uses none of its symbols.
target_link_libraries(upscale PRIVATE qops_torch -Wl,--no-as-needed torch torch_cpu c10)
