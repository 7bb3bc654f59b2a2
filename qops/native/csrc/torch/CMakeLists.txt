# Building needs no PyTorch. We link against a stub library that has libtorch_cpu's name and the
# functions of stable_abi.h, so that the loader finds them in the real library at run time.
file(READ stable_abi.h declarations)
string(REGEX MATCHALL "\nint32_t [a-z0-9_]+" functions "${declarations}")
list(TRANSFORM functions REPLACE "\nint32_t (.+)" "QOPS_API void \\1() {}\n")
string(JOIN "" functions ${functions})
file(CONFIGURE OUTPUT stand_in.cpp CONTENT "#include \"qops.h\"\nextern \"C\" {\n${functions}}\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS stable_abi.h)
add_library(qops_torch_stand_in SHARED ${CMAKE_CURRENT_BINARY_DIR}/stand_in.cpp)
target_include_directories(qops_torch_stand_in PRIVATE ../include)
set_target_properties(qops_torch_stand_in PROPERTIES OUTPUT_NAME torch_cpu)

add_library(qops_torch SHARED ops.cpp registry.cpp session.cpp)
target_include_directories(qops_torch PRIVATE ../program)
target_link_libraries(qops_torch PRIVATE qops_native qops_torch_stand_in)

set(origin $ORIGIN)
if(APPLE)
  # Use the suffix .so on macOS as on Linux, as Python's own extension modules do.
  set_target_properties(qops_native qops_torch PROPERTIES SUFFIX .so)
  set(origin @loader_path)
elseif(WIN32)
  set_target_properties(qops_native qops_torch PROPERTIES PREFIX lib)
  set_target_properties(qops_torch_stand_in PROPERTIES PREFIX "")
endif()
set_target_properties(qops_torch PROPERTIES
  UNITY_BUILD ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "${origin};${origin}/../../torch/lib")
