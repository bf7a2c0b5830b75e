/* What macOS does unlike other POSIX systems. */
#ifdef __APPLE__
#include "posix.h"

void* posix_open_copy(const os_file* image, const uint8_t* digest, size_t digest_bytes) {
  (void)digest, (void)digest_bytes;
  char name[OS_MAX_PATH];
  snprintf(name, sizeof name, "%s/neo-model-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
  int copy = mkstemp(name);
  if (copy < 0) return NULL;
  bool written = write(copy, image->data, image->size) == (ssize_t)image->size;
  close(copy);
  void* library = written ? dlopen(name, RTLD_NOW | RTLD_LOCAL) : NULL;
  unlink(name);
  return library;
}

void posix_become_worker(int cpu_rank) {
  (void)cpu_rank; /* threads cannot be pinned */
  pthread_setname_np("neo-worker");
}

int os_usable_cpus(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
uint64_t os_hardware_capabilities(void) { return 0; }
bool os_permit_tiles(void) { return false; }

#endif
