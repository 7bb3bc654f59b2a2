// A photo as planes of floats from 0 to 1, read from and written to binary PPM files.
#pragma once

#include <algorithm>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Photo {
  int height = 0, width = 0;
  std::vector<float> planes;
};

inline Photo read_ppm(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  Photo photo;
  std::string magic, comment;
  int white = 0;
  file >> magic;
  for (int* number : {&photo.width, &photo.height, &white}) {
    while ((file >> std::ws).peek() == '#') std::getline(file, comment);
    file >> *number;
  }
  file.get();
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  const size_t pixels = size_t(std::max(photo.height, 0)) * std::max(photo.width, 0);
  if (magic != "P6" || white != 255 || !pixels || bytes.size() != 3 * pixels) {
    throw std::runtime_error(path + " is not a whole binary PPM file of 8-bit RGB");
  }
  photo.planes.resize(bytes.size());
  for (size_t i = 0; i < bytes.size(); ++i) {
    photo.planes[i % 3 * pixels + i / 3] = static_cast<unsigned char>(bytes[i]) / 255.0f;
  }
  return photo;
}

inline void write_ppm(const std::string& path, const float* planes, size_t height, size_t width) {
  std::ofstream file(path, std::ios::binary);
  file << "P6\n" << width << ' ' << height << "\n255\n";
  for (size_t i = 0; i < 3 * height * width; ++i) {
    file.put(
        char(int(std::clamp(planes[i % 3 * height * width + i / 3], 0.0f, 1.0f) * 255 + 0.5f)));
  }
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}
