// Preloaded, it shifts a process's time of day by the seconds that a file holds as one int64.
// libfaketime cannot: it hangs Redis's allocator, and makes Python's time.sleep fail.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <ctime>

static const volatile int64_t* skew;

// A fork calls this again, once it has the environment of its host.
extern "C" __attribute__((constructor)) void follow_host_clock() {
  if (const char* path = getenv("HOST_CLOCK")) {
    int file = open(path, O_RDONLY);
    skew = static_cast<int64_t*>(mmap(nullptr, sizeof *skew, PROT_READ, MAP_SHARED, file, 0));
    close(file);
  }
}

extern "C" int clock_gettime(clockid_t clock, timespec* now) noexcept {
  int status = syscall(SYS_clock_gettime, clock, now);
  if (skew && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) now->tv_sec += *skew;
  return status;
}

extern "C" int gettimeofday(timeval* now, void*) noexcept {
  timespec exact;
  clock_gettime(CLOCK_REALTIME, &exact);
  *now = {exact.tv_sec, exact.tv_nsec / 1000};
  return 0;
}

extern "C" time_t time(time_t* seconds) noexcept {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  if (seconds) *seconds = now.tv_sec;
  return now.tv_sec;
}
