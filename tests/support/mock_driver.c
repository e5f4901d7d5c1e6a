// The half of the mock amdxdna driver that must be C. It is preloaded into a process that uses the real XRT.
//
// It redirects sysfs and /dev/accel into a folder, and hands the device's ioctls to mock_driver.py. Only
// waiting is done here, since a real wait holds the GIL and is cut short by signals.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

// mock_driver.py sets these.
char mock_root[PATH_MAX];
int mock_memory = -1;                            // a sparse file, which holds all buffers
int (*mock_ioctl)(unsigned number, void *block); // returns an errno, or 0
int mock_refuses_maps;                           // as if the memlock limit were reached
volatile uint32_t *mock_packet;                  // the header of the latest command

enum { kWaitForSyncObject = 0xCA, kCompleted = 4, kStateMask = 15 };

struct wait_block {
  uint64_t handles, points;
  int64_t deadline;
};

static int device = -1;

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static const char *redirect(const char *path) {
  static __thread char redirected[2 * PATH_MAX];
  const int is_ours = starts_with(path, "/sys/bus/pci") || starts_with(path, "/sys/devices/mock") ||
                      starts_with(path, "/dev/accel");
  if (!*mock_root || !is_ours)
    return path;
  snprintf(redirected, sizeof redirected, "%s%s", mock_root, path);
  return redirected;
}

static int open_in(int folder, const char *path, int flags, va_list rest) {
  if (*mock_root && !strcmp(path, "/dev/accel/accel0"))
    return device = dup(mock_memory);
  return REAL(openat)(folder, redirect(path), flags, va_arg(rest, int));
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int file = open_in(AT_FDCWD, path, flags, rest);
  va_end(rest);
  return file;
}

int openat(int folder, const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int file = open_in(folder, path, flags, rest);
  va_end(rest);
  return file;
}

FILE *fopen(const char *path, const char *mode) { return REAL(fopen)(redirect(path), mode); }
DIR *opendir(const char *path) { return REAL(opendir)(redirect(path)); }
int stat(const char *path, struct stat *status) { return REAL(stat)(redirect(path), status); }
int lstat(const char *path, struct stat *status) { return REAL(lstat)(redirect(path), status); }
ssize_t readlink(const char *path, char *to, size_t size) { return REAL(readlink)(redirect(path), to, size); }

char *realpath(const char *path, char *to) {
  char *(*const real)(const char *, char *) = dlvsym(RTLD_NEXT, "realpath", "GLIBC_2.3");
  char *found = real(redirect(path), to);
  if (found && redirect(path) != path && starts_with(found, mock_root))
    memmove(found, found + strlen(mock_root), strlen(found) - strlen(mock_root) + 1);
  return found;
}

char *__realpath_chk(const char *path, char *to, size_t size) { return realpath(path, to); }

static int fail(int number) {
  errno = number;
  return -1;
}

// Nothing is really locked, so that the tests need no privilege.
void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
  if (file >= 0 && file == device && mock_refuses_maps) {
    errno = EAGAIN;
    return MAP_FAILED;
  }
  return REAL(mmap)(address, size, protection, flags & ~MAP_LOCKED, file, offset);
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

// mock_driver.py runs this in a thread, without the GIL.
void mock_complete_later(volatile uint32_t *packet, int milliseconds) {
  for (const int64_t end = now() + milliseconds * 1000000ll; now() < end;)
    usleep(1000);
  *packet = (*packet & ~kStateMask) | kCompleted;
}

static int wait_for_the_packet(const struct wait_block *block) {
  while ((*mock_packet & kStateMask) < kCompleted) {
    if (now() > block->deadline)
      return fail(ETIME);
    if (usleep(1000))
      return fail(EINTR);
  }
  return 0;
}

int ioctl(int file, unsigned long request, void *block) {
  if (file < 0 || file != device)
    return REAL(ioctl)(file, request, block);
  if ((request & 0xFF) == kWaitForSyncObject)
    return wait_for_the_packet(block);
  const int error = mock_ioctl ? mock_ioctl(request & 0xFF, block) : 0; // XRT outlives the interpreter
  return error ? fail(error) : 0;
}
