/* The C library's headers. The linker carries none for Android, so we declare what we use of it. */
#ifndef NEO_LIBC_H_
#define NEO_LIBC_H_

#ifdef __ANDROID__
#include "android/bionic.h"
#else
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#endif

#endif
