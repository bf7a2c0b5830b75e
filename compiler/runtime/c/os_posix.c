/* Linux, Android and macOS. */
#ifndef _WIN32
#include "posix.h"

#include "errors.h"

#define HUGE_PAGE ((size_t)2 << 20)

#if defined(__APPLE__)
#define NANOSECONDS st_mtimespec.tv_nsec
#elif defined(__ANDROID__)
#define NANOSECONDS st_mtime_nsec
#else
#define NANOSECONDS st_mtim.tv_nsec
#endif

/* Files */

bool os_is_folder(const char* path) {
  struct stat status;
  return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool os_exists(const char* path) { return access(path, F_OK) == 0; }

bool os_list_folder(const char* path, bool (*visit)(const char* name, void* context), void* context) {
  DIR* folder = opendir(path);
  if (!folder) return false;
  bool found = false;
  for (struct dirent* entry; !found && (entry = readdir(folder));) found = visit(entry->d_name, context);
  closedir(folder);
  return found;
}

static int64_t stamp_of(const struct stat* status) {
  return (int64_t)status->st_mtime * 1000000000 + status->NANOSECONDS;
}

static char* read_whole(int descriptor, size_t size) {
  char* data = os_allocate(size);
  for (size_t done = 0; data && done < size;) {
    ssize_t count = read(descriptor, data + done, size - done);
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      os_release(data, size);
      return NULL;
    }
  }
  return data;
}

static enum NeoStatus status_of_errno(void) {
  return errno == ENOMEM || errno == EMFILE || errno == ENFILE ? NEO_NO_RESOURCES : NEO_SYSTEM_FAILURE;
}

int os_open_file(os_file* file, const char* path, size_t copy_limit) {
  struct stat status;
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return neo_fail(status_of_errno(), "Cannot open %s: %s.", path, strerror(errno));
  if (fstat(descriptor, &status) || !S_ISREG(status.st_mode) || status.st_size == 0 || (uint64_t)status.st_size > SIZE_MAX) {
    close(descriptor);
    return neo_fail(NEO_BAD_ARTIFACT, "%s is empty, too large for this device, or not a file.", path);
  }
  size_t size = status.st_size;
  bool mapped = size > copy_limit;
  char* data = mapped ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : read_whole(descriptor, size);
  if (!data || data == MAP_FAILED) {
    neo_fail(status_of_errno(), "Cannot read %s: %s.", path, strerror(errno));
    close(descriptor);
    return -1;
  }
  if (!mapped) close(descriptor);
  *file = (os_file){data, size, mapped ? descriptor : -1, stamp_of(&status)};
  return 0;
}

enum os_file_state os_check_file(const os_file* file) {
  struct stat status;
  if (file->descriptor < 0 || fstat(file->descriptor, &status)) return OS_FILE_SAME;
  if ((size_t)status.st_size != file->size) return OS_FILE_RESIZED;
  return stamp_of(&status) == file->stamp ? OS_FILE_SAME : OS_FILE_TOUCHED;
}

void os_accept_file(os_file* file) {
  struct stat status;
  if (fstat(file->descriptor, &status) == 0) file->stamp = stamp_of(&status);
}

void os_drop_pages(const os_file* file) {
  if (file->descriptor >= 0) madvise((void*)file->data, file->size, MADV_DONTNEED);
}

void os_close_file(os_file* file) {
  if (!file->data) return;
  if (file->descriptor >= 0) close(file->descriptor);
  os_release((void*)file->data, file->size);
  file->data = NULL;
}

/* Libraries */

/* The loader knows a library by its path, so spell the digest into the path: "./" for a one, and "/" for a zero. */
void* posix_open_uniquely(const char* path, const uint8_t* digest, size_t digest_bytes) {
  char name[OS_MAX_PATH];
  const char* slash = strrchr(path, '/');
  const char* base = slash ? slash + 1 : path;
  snprintf(name, sizeof name, "%.*s./", (int)(base - path), path);
  for (size_t bit = 0; bit < 8 * digest_bytes; bit++)
    neo_append(name, sizeof name, digest[bit / 8] >> bit % 8 & 1 ? "./" : "/");
  neo_append(name, sizeof name, "%s", base);
  return dlopen(name, RTLD_NOW | RTLD_LOCAL);
}

void* os_open_library(const char* path, const os_file* image, const uint8_t* digest, size_t digest_bytes) {
  void* library = posix_open_copy(image, digest, digest_bytes);
  if (!library) library = posix_open_uniquely(path, digest, digest_bytes);
  if (!library) {
    const char *reason = dlerror(), *after_name = strstr(reason, ": ");
    /* The dynamic loader gives its reason only as text. */
    bool shortage = strstr(reason, " map ") || strstr(reason, strerror(ENOMEM)) || strstr(reason, strerror(EMFILE));
    neo_fail(shortage ? NEO_NO_RESOURCES : NEO_SYSTEM_FAILURE, "Cannot load %s: %s.", path, after_name ? after_name + 2 : reason);
  }
  return library;
}

void* os_open_system_library(const char* name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

void* os_find_symbol(void* library, const char* name) { return dlsym(library, name); }

void os_close_library(void* library) { dlclose(library); }

/* Memory */

void* os_allocate(size_t bytes) {
  void* memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
  if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

void os_release(void* memory, size_t bytes) { munmap(memory, bytes); }

/* Threads */

struct os_thread {
  pthread_t id;
  void* (*function)(void*);
  void* argument;
  int cpu_rank;
};

struct os_monitor {
  pthread_mutex_t mutex;
  pthread_cond_t condition;
};

static void* run_thread(void* argument) {
  os_thread* thread = argument;
  posix_become_worker(thread->cpu_rank);
  return thread->function(thread->argument);
}

os_thread* os_start_thread(void* (*function)(void*), void* argument, int cpu_rank) {
  os_thread* thread = malloc(sizeof *thread);
  if (!thread) return NULL;
  *thread = (os_thread){.function = function, .argument = argument, .cpu_rank = cpu_rank};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, OS_THREAD_STACK);

  /* The host's signal handlers expect to run on the host's threads. A fault can only be handled where it occurs. */
  sigset_t all, before;
  sigfillset(&all);
  const int faults[] = {SIGILL, SIGBUS, SIGFPE, SIGSEGV};
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&all, faults[i]);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int failed = pthread_create(&thread->id, &attributes, run_thread, thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  if (failed) {
    free(thread);
    return NULL;
  }
  return thread;
}

void os_join_thread(os_thread* thread) {
  pthread_join(thread->id, NULL);
  free(thread);
}

os_monitor* os_new_monitor(void) {
  os_monitor* monitor = malloc(sizeof *monitor);
  if (monitor) pthread_mutex_init(&monitor->mutex, NULL), pthread_cond_init(&monitor->condition, NULL);
  return monitor;
}

void os_delete_monitor(os_monitor* monitor) { free(monitor); }
void os_lock(os_monitor* monitor) { pthread_mutex_lock(&monitor->mutex); }
void os_unlock(os_monitor* monitor) { pthread_mutex_unlock(&monitor->mutex); }
void os_wait(os_monitor* monitor) { pthread_cond_wait(&monitor->condition, &monitor->mutex); }
void os_wake_all(os_monitor* monitor) { pthread_cond_broadcast(&monitor->condition); }
void os_yield(void) { sched_yield(); }

/* The machine */

int64_t os_process_id(void) { return getpid(); }

double os_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

#endif
