// Prints every file under a folder, the way a C++ program would read them.

#include <glob.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>

int main(int /*argc*/, char** argv) {
  namespace fs = std::filesystem;
  glob_t matches{};
  if (glob((std::string{argv[1]} + "/port[s]").c_str(), 0, nullptr, &matches) != 0) return 1;
  const fs::path folder = fs::canonical(matches.gl_pathv[0]).parent_path();
  globfree(&matches);

  std::set<std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator{folder}) {
    if (entry.is_regular_file()) files.insert(entry.path());
  }
  for (const std::string& file : files) std::cout << file << ' ' << std::ifstream{file}.rdbuf();
}
