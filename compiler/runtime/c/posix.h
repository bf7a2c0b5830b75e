/* What `os_posix.c` shares with the files for Linux and macOS. Include it first. */
#ifndef NEO_POSIX_H_
#define NEO_POSIX_H_

#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "libc.h"
#include "os.h"

#ifndef __ANDROID__
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#endif

/* Loads a private copy of `image`, which is safe from whatever then happens to the file. NULL where it cannot. */
void* posix_open_copy(const os_file* image, const uint8_t* digest, size_t digest_bytes);
void* posix_open_uniquely(const char* path, const uint8_t* digest, size_t digest_bytes);
/* Names the calling thread and, unless `cpu_rank` is -1, pins it. */
void posix_become_worker(int cpu_rank);

#endif
