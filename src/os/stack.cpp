#include "os/stack.hpp"

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>

#include <filesystem>
#include <vector>

#include "os/descriptor.hpp"

namespace verbena::os {
namespace {

constexpr std::size_t kMaxItems = 1U << 22;

template <class T>
std::vector<T> read_at(const Descriptor& file, std::uint64_t offset, std::size_t count) {
  std::vector<T> items(std::min(count, kMaxItems));
  const ssize_t size =
      pread(file.get(), items.data(), items.size() * sizeof(T), static_cast<off_t>(offset));
  items.resize(static_cast<std::size_t>(std::max<ssize_t>(size, 0)) / sizeof(T));
  return items;
}

/// From the file's full symbol table: dladdr knows only the functions that it exports.
std::string function_at(const std::string& path, std::uintptr_t address) {
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  const auto header = read_at<Elf64_Ehdr>(file, 0, 1);
  const auto sections = header.empty()
                            ? std::vector<Elf64_Shdr>{}
                            : read_at<Elf64_Shdr>(file, header[0].e_shoff, header[0].e_shnum);
  for (const Elf64_Shdr& section : sections) {
    if ((section.sh_type != SHT_SYMTAB && section.sh_type != SHT_DYNSYM) ||
        section.sh_link >= sections.size())
      continue;
    for (const Elf64_Sym& symbol :
         read_at<Elf64_Sym>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Sym))) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || address - symbol.st_value >= symbol.st_size)
        continue;
      auto name = read_at<char>(file, sections[section.sh_link].sh_offset + symbol.st_name, 1024);
      name.push_back('\0');
      const std::unique_ptr<char, void (*)(void*)> plain{
          ::abi::__cxa_demangle(name.data(), nullptr, nullptr, nullptr), std::free};
      return plain && name[0] == '_' ? plain.get() : name.data();
    }
  }
  return "??";
}

const link_map* object_at(const void* address) {
  Dl_info symbol{};
  link_map* object = nullptr;
  return dladdr1(address, &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP) != 0
             ? object
             : nullptr;
}

}  // namespace

Stack Stack::here() {
  Stack stack;
  backtrace(stack.frames.data(), static_cast<int>(stack.frames.size()));
  return stack;
}

std::string Stack::describe() const {
  std::string lines;
  for (int depth = 0; void* const frame : frames) {
    const link_map* const object = object_at(frame);
    if (object == nullptr || object == object_at(reinterpret_cast<void*>(&object_at))) continue;
    std::error_code ignored;
    const std::string path =
        object->l_name[0] != '\0'
            ? object->l_name
            : std::filesystem::read_symlink("/proc/self/exe", ignored).string();
    // A return address is just past its call, and may be on the next line.
    const std::uintptr_t call = reinterpret_cast<std::uintptr_t>(frame) - object->l_addr - 1;
    const std::string function = function_at(path, call);
    lines += text("\n    #{} {} ({}+{:#x})", depth++, function, path, call);
    if (function == "main") break;
  }
  return lines;
}

}  // namespace verbena::os
