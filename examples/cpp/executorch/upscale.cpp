// `upscale MODEL.pte IN.ppm OUT.ppm` runs a program from export_executorch.py.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <iostream>

#include "../ppm.h"

int main(int count, char** arguments) try {
  if (count != 4) throw std::runtime_error("usage: upscale MODEL.pte IN.ppm OUT.ppm");
  Photo photo = read_ppm(arguments[2]);
  const auto image =
      executorch::extension::from_blob(photo.planes.data(), {1, 3, photo.height, photo.width});

  executorch::extension::Module model(arguments[1]);
  const auto results = model.forward(image);
  if (!results.ok()) throw std::runtime_error("ExecuTorch failed, and has logged why");

  const auto& large = results->at(0).toTensor();
  write_ppm(arguments[3], large.const_data_ptr<float>(), large.size(2), large.size(3));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
