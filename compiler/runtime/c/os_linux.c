/* What Linux and Android do unlike other POSIX systems. */
#ifdef __linux__
#include "posix.h"

#ifndef __ANDROID__
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

#ifndef NEO_SYSTEM_ROOT /* tests point this at a made-up /proc and /sys */
#define NEO_SYSTEM_ROOT ""
#endif

typedef union {
  cpu_set_t set;
  uint8_t bytes[sizeof(cpu_set_t)];
} cpu_mask;

void* posix_open_copy(const os_file* image, const uint8_t* digest, size_t digest_bytes) {
  void* library = NULL;
#ifndef __ANDROID__ /* an app's sandbox may kill it for an unexpected system call */
  int copy = syscall(SYS_memfd_create, "compiled.so", 1 /* MFD_CLOEXEC */);
  if (copy < 0) return NULL;
  char name[32];
  snprintf(name, sizeof name, "/proc/self/fd/%d", copy);
  if (write(copy, image->data, image->size) == (ssize_t)image->size)
    library = posix_open_uniquely(name, digest, digest_bytes);
  close(copy);
#endif
  return library;
}

/* Returns how many; 0 if that is not known. */
static int allowed_cpus(cpu_mask* mask) {
  int count = 0;
  memset(mask, 0, sizeof *mask);
  sched_getaffinity(0, sizeof mask->set, &mask->set);
  for (size_t i = 0; i < sizeof mask->bytes; i++) count += __builtin_popcount(mask->bytes[i]);
  return count;
}

void posix_become_worker(int cpu_rank) {
  pthread_setname_np(pthread_self(), "neo-worker");
  cpu_mask allowed, chosen = {.bytes = {0}};
  int count = allowed_cpus(&allowed);
  if (cpu_rank < 0 || !count) return;
  cpu_rank %= count;
  for (size_t cpu = 0; cpu < 8 * sizeof allowed.bytes; cpu++)
    if (allowed.bytes[cpu / 8] >> cpu % 8 & 1 && cpu_rank-- == 0) chosen.bytes[cpu / 8] = 1 << cpu % 8;
  sched_setaffinity(0, sizeof chosen.set, &chosen.set);
}

static int read_numbers(const char* folder, const char* name, long long* first, long long* second) {
  char path[OS_MAX_PATH + 32];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%lld %lld", first, second);
  fclose(file);
  return count;
}

/* The tightest quota from a cgroup up to the root, which in a container is the container's own. */
static long long quota_cpus(const char* mount, const char* group) {
  char folder[OS_MAX_PATH];
  snprintf(folder, sizeof folder, "%s%s", mount, group);
  long long least = INT_MAX;
  while (strlen(folder) >= strlen(mount)) {
    long long quota = 0, period = 0, unused;
    if (read_numbers(folder, "cpu.max", &quota, &period) < 2) {
      read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused);
      read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
    }
    if (quota > 0 && period > 0 && (quota + period - 1) / period < least) least = (quota + period - 1) / period;
    *strrchr(folder, '/') = 0;
  }
  return least;
}

int os_usable_cpus(void) {
  cpu_mask allowed;
  long long count = allowed_cpus(&allowed);
  if (!count) count = sysconf(_SC_NPROCESSORS_ONLN);
  FILE* groups = fopen(NEO_SYSTEM_ROOT "/proc/self/cgroup", "re");
  char line[OS_MAX_PATH / 2];
  while (groups && fgets(line, sizeof line, groups)) {
    line[strcspn(line, "\n")] = 0;
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
    if (!group) continue;
    *group++ = 0;
    const char* mount = *controllers ? NULL : NEO_SYSTEM_ROOT "/sys/fs/cgroup";
    for (char* name; (name = strsep(&controllers, ","));)
      if (!strcmp(name, "cpu")) mount = NEO_SYSTEM_ROOT "/sys/fs/cgroup/cpu";
    long long quota = mount ? quota_cpus(mount, group) : count;
    if (quota < count) count = quota;
  }
  if (groups) fclose(groups);
  return count < 1 ? 1 : count;
}

uint64_t os_hardware_capabilities(void) { return (uint64_t)getauxval(AT_HWCAP2) << 32 | (uint32_t)getauxval(AT_HWCAP); }

bool os_permit_tiles(void) {
#if defined(__x86_64__) && !defined(__ANDROID__)
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
  return false;
#endif
}

#endif
