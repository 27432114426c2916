/* The C side of bench_export.py: it runs an entry point on a file of inputs, or times it.
 *
 *   time_program first MODEL ENTRY                      prints a line when it has a result
 *   time_program check MODEL ENTRY < inputs > outputs   call after call, each input and output in turn
 *   time_program bound|copied MODEL ENTRY ROUNDS CALLS < inputs   prints each round's seconds a call
 */
#define _POSIX_C_SOURCE 200809L
#include <string.h>
#include <time.h>

#include "../capi/examples/common.h"

enum { MOST_TENSORS = 16 };

int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuStreamCreate(void** stream, unsigned flags);
int cuMemAlloc_v2(void** memory, size_t bytes);
int cuMemcpy(void* target, const void* source, size_t bytes);
int cuCtxSynchronize(void);

static void cuda(int status) { require(!status, "a call of the driver failed"); }

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

int main(int count, char** arguments) {
  require(count >= 4, "see the top of time_program.c");
  const char* mode = arguments[1];
  cobia_program* program;
  cobia_instance* instance;
  const double began = now();
  check(cobia_program_load(arguments[2], &program));
  const double loaded = now();
  check(cobia_instance_create(program, &instance));
  const double created = now();

  const int32_t entry = entry_named(program, arguments[3]);
  const cobia_entry_info* info = cobia_program_entry(program, entry);
  const int inputs = info->input_count, all = inputs + info->output_count;
  void *context, *stream, *host[MOST_TENSORS], *device[MOST_TENSORS];
  size_t bytes[MOST_TENSORS];
  require(all <= MOST_TENSORS, "it has too many tensors");
  cuda(cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) || cuStreamCreate(&stream, 1));
  for (int at = 0; at < all; at++) {
    bytes[at] = (at < inputs ? info->inputs[at] : info->outputs[at - inputs]).bytes;
    host[at] = allocate(bytes[at]);
    cuda(cuMemAlloc_v2(&device[at], bytes[at]));
  }
  const void* const* on_device = (const void* const*)device;

  if (!strcmp(mode, "first")) {
    check(cobia_instance_run(instance, entry, (const void* const*)host, host + inputs, stream));
    check(cobia_instance_synchronize(instance, stream));
    printf("%.3f %.3f %.3f\n", loaded - began, created - loaded, now() - created);
    return fflush(stdout);
  }
  if (strcmp(mode, "copied")) check(cobia_instance_bind(instance, entry, on_device, device + inputs));
  for (;;) {
    for (int at = 0; at < inputs; at++) {
      if (!fread(host[at], bytes[at], 1, stdin)) return 0;
      cuda(cuMemcpy(device[at], host[at], bytes[at]) || cuCtxSynchronize());
    }
    if (strcmp(mode, "check")) break;
    check(cobia_instance_run(instance, entry, on_device, device + inputs, stream));
    check(cobia_instance_synchronize(instance, stream));
    for (int at = inputs; at < all; at++) {
      cuda(cuMemcpy(host[at], device[at], bytes[at]));
      fwrite(host[at], bytes[at], 1, stdout);
    }
  }
  require(count == 6, "timing needs ROUNDS and CALLS");
  for (int rounds = atoi(arguments[4]), calls = atoi(arguments[5]); rounds > 0; rounds--) {
    const double start = now();
    for (int call = 0; call < calls; call++)
      check(cobia_instance_run(instance, entry, on_device, device + inputs, stream));
    check(cobia_instance_synchronize(instance, stream));
    printf("%g\n", (now() - start) / calls);
  }
  return 0;
}
