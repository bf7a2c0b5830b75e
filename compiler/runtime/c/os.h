/* Everything that depends on the operating system. */
#ifndef NEO_OS_H_
#define NEO_OS_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OS_MAX_PATH 4096
#define OS_THREAD_STACK ((size_t)1 << 20)

#ifdef _WIN32
#define OS_LIST_SEPARATOR ";"
#define OS_FOLDER_SEPARATOR '\\'
#else
#define OS_LIST_SEPARATOR ":"
#define OS_FOLDER_SEPARATOR '/'
#endif

typedef struct {
  const char* data;
  size_t size;
  int descriptor; /* -1 unless the file is mapped */
  int64_t stamp;
} os_file;

enum os_file_state { OS_FILE_SAME, OS_FILE_TOUCHED, OS_FILE_RESIZED };

bool os_is_folder(const char* path);
bool os_exists(const char* path);
/* Calls `visit` with the name of each entry, until that gives true. Returns whether it did. */
bool os_list_folder(const char* path, bool (*visit)(const char* name, void* context), void* context);
/* A file of up to `copy_limit` bytes is read; a larger one is mapped. */
int os_open_file(os_file* file, const char* path, size_t copy_limit);
enum os_file_state os_check_file(const os_file* file);
void os_accept_file(os_file* file);
/* Takes a mapped file's pages out of the process's memory, until they are read again. */
void os_drop_pages(const os_file* file);
void os_close_file(os_file* file);

/* Loads `image`, which is the content of `path`, under a name that is unique to `digest`. */
void* os_open_library(const char* path, const os_file* image, const uint8_t* digest, size_t digest_bytes);
void* os_open_system_library(const char* name);
void* os_find_symbol(void* library, const char* name);
void os_close_library(void* library);

/* Aligned to a page, and zeroed. */
void* os_allocate(size_t bytes);
void os_release(void* memory, size_t bytes);

typedef struct os_thread os_thread;
typedef struct os_monitor os_monitor;

/* `cpu_rank` pins the thread to that one of the allowed CPUs; -1 leaves it free. */
os_thread* os_start_thread(void* (*function)(void*), void* argument, int cpu_rank);
void os_join_thread(os_thread* thread);
os_monitor* os_new_monitor(void);
void os_delete_monitor(os_monitor* monitor);
void os_lock(os_monitor* monitor);
void os_unlock(os_monitor* monitor);
void os_wait(os_monitor* monitor);
void os_wake_all(os_monitor* monitor);
void os_yield(void);

/* Changes in the child of a fork, where no other thread has survived. */
int64_t os_process_id(void);
int os_usable_cpus(void);
double os_seconds(void);
uint64_t os_hardware_capabilities(void); /* on Arm */
bool os_permit_tiles(void);              /* asks that the whole process may use AMX */

#endif
