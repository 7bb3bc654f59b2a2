# Building needs no PyTorch. An empty library of its name has the loader look there for its symbols.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(qops_torch_stand_in SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
set_target_properties(qops_torch_stand_in PROPERTIES OUTPUT_NAME torch_cpu)

add_library(qops_torch SHARED ops.cpp registry.cpp session.cpp)
target_include_directories(qops_torch PRIVATE ../program)
target_link_options(qops_torch PRIVATE LINKER:--no-as-needed)
target_link_libraries(qops_torch PRIVATE qops_native qops_torch_stand_in)
set_target_properties(qops_torch PROPERTIES
  UNITY_BUILD ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib")
