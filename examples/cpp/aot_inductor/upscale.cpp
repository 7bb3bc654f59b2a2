// `upscale MODEL.pt2 IN.ppm OUT.ppm` runs a package from export_aot_inductor.py.
#include <ATen/ops/from_blob.h>
#include <qops_torch.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

#include "../ppm.h"

int main(int count, char** arguments) try {
  if (count != 4) throw std::runtime_error("usage: upscale MODEL.pt2 IN.ppm OUT.ppm");
  Photo photo = read_ppm(arguments[2]);
  const at::Tensor image = at::from_blob(photo.planes.data(), {1, 3, photo.height, photo.width});

  qops_torch_register();
  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  const at::Tensor large = model.run({image}).at(0).contiguous();

  write_ppm(arguments[3], large.const_data_ptr<float>(), large.size(2), large.size(3));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
