// Finds the verbs as NCCL does, without linking them, and prints the first device's name.
// It also loads the plugin that its argument names, which only its RUNPATH leads to.

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <cstdio>

#define FIND(name) reinterpret_cast<decltype(&(name))>(dlvsym(verbs, #name, "IBVERBS_1.1"))

int main(int argc, char** argv) {
  void* const verbs = dlopen("libibverbs.so", RTLD_NOW);
  if (verbs == nullptr || (argc > 1 && dlopen(argv[1], RTLD_NOW) == nullptr)) return 1;
  ibv_device** const devices = FIND(ibv_get_device_list)(nullptr);
  ibv_context* const context = FIND(ibv_open_device)(devices[0]);
  std::puts(FIND(ibv_get_device_name)(context->device));
  FIND(ibv_free_device_list)(devices);
  return FIND(ibv_close_device)(context);
}
