/* cobia for C99 and anything that can call it: exported programs, convolution and pooling.
 *
 * `stream` is a CUstream or a cudaStream_t, null for the default stream. Calls queue their work and return.
 */
#ifndef COBIA_H
#define COBIA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum {
  COBIA_SUCCESS = 0,
  COBIA_INVALID_PROBLEM = 2, /* A wrong argument. */
  COBIA_FAILURE = 5,         /* CUDA or a library is missing or failed, or memory ran out. */
  COBIA_INVALID_FILE = 6,    /* It cannot be read, is damaged, or has a newer format. */
  COBIA_UNSUPPORTED_GPU = 7  /* This GPU cannot run the program's kernels. */
};

/* Convolution and pooling take the first four. */
enum {
  COBIA_F32,
  COBIA_F64,
  COBIA_F16,
  COBIA_BF16,
  COBIA_I8,
  COBIA_I16,
  COBIA_I32,
  COBIA_I64,
  COBIA_U8,
  COBIA_BOOL
};

/* Why the calling thread's latest failed call failed. The text lasts until its next failure. */
const char* cobia_last_error(void);

/* Such as "1.2.3". */
const char* cobia_version(void);

/* Such as "bfloat16", and 2. Null and 0 if there is no such dtype. */
const char* cobia_dtype_name(int32_t dtype);
size_t cobia_dtype_size(int32_t dtype);

/* ---- Exported programs. A file holds GPU code: load only one that you would trust as a program. ---- */

/* Weights and kernels on one GPU. Threads may share it. */
typedef struct cobia_program cobia_program;

/* A program's state, scratch memory and CUDA graphs. It serves one thread at a time. */
typedef struct cobia_instance cobia_instance;

/* An input or an output. It is dense, in row-major order. */
typedef struct cobia_tensor_info {
  const char* name; /* UTF-8. */
  int32_t dtype, rank;
  const int64_t* shape;
  size_t bytes;
  int32_t is_written; /* An input may be, as a cache is. */
} cobia_tensor_info;

/* A function at one set of shapes. Those of one function follow each other, under one name. */
typedef struct cobia_entry_info {
  const char* name;
  int32_t input_count, output_count;
  const cobia_tensor_info *inputs, *outputs;
} cobia_entry_info;

/* Onto the current context's GPU, or with none onto the first. The file is not needed afterwards. */
int32_t cobia_program_load(const char* path, cobia_program** program);
int32_t cobia_program_load_memory(const void* data, size_t bytes, cobia_program** program);

/* Null is allowed. Its instances go on working. */
void cobia_program_destroy(cobia_program* program);

/* What these return lasts until the program is destroyed. It is null or -1 if there is no such thing. */
int32_t cobia_program_entry_count(const cobia_program* program);
const cobia_entry_info* cobia_program_entry(const cobia_program* program, int32_t entry);
int32_t cobia_program_find_entry(const cobia_program* program, const char* name); /* The first. */
const char* cobia_program_metadata(const cobia_program* program, const char* key);

/* The device memory that the program holds, and that each instance will. */
size_t cobia_program_shared_bytes(const cobia_program* program);
size_t cobia_program_instance_bytes(const cobia_program* program);

/* How many of the tuned engines of cuDNN and cuBLASLt gave way to their heuristics here, and may be slower.
 */
int32_t cobia_program_replaced_engines(const cobia_program* program);

/* It allocates all that its runs need, and starts with the state that is in the file. */
int32_t cobia_instance_create(const cobia_program* program, cobia_instance** instance);

/* Replays an entry's graph. There is a pointer for each input and each output, in their order, and a null
 * output is dropped. Unless these very pointers are bound, the arrays are copied in and out, and may be in
 * any memory, even the host's. An instance's runs must not overlap: keep to one stream, or order them.
 */
int32_t cobia_instance_run(cobia_instance* instance, int32_t entry, const void* const* inputs,
                           void* const* outputs, void* stream);

/* Captures a further graph, with which runs on these device pointers copy nothing. They must be aligned to
 * 16 bytes, and those that are written must overlap no other. `unbind` frees all of an entry's such graphs.
 */
int32_t cobia_instance_bind(cobia_instance* instance, int32_t entry, const void* const* inputs,
                            void* const* outputs);
int32_t cobia_instance_unbind(cobia_instance* instance, int32_t entry);

/* Waits for the stream. Kernels skip an index that is out of range, and this or the next run reports it. */
int32_t cobia_instance_synchronize(cobia_instance* instance, void* stream);

/* Puts the state back as it is in the file, random numbers included. */
int32_t cobia_instance_reset(cobia_instance* instance, void* stream);

/* Starts its random numbers afresh. They are those that follow `cb.manual_seed(seed)`. */
int32_t cobia_instance_seed(cobia_instance* instance, uint64_t seed, void* stream);

/* Null is allowed. Its work must have ended. */
void cobia_instance_destroy(cobia_instance* instance);

/* ---- Convolution and pooling ----
 *
 * Tensors are dense NCL, NCHW or NCDHW device memory. Results are overwritten, and must not overlap an input.
 */

/* Lets float32 convolutions use TF32, in all threads. It starts off. A plan keeps what it was made with. */
void cobia_set_tf32(int32_t enabled);

/* ---- One call a problem: cobia_<family>_<n>d_<direction>_<dtype>_run ---- */

/* One argument for each spatial dimension. */
#define COBIA_DIMS_1(name) int32_t name##_w
#define COBIA_DIMS_2(name) int32_t name##_h, COBIA_DIMS_1(name)
#define COBIA_DIMS_3(name) int32_t name##_d, COBIA_DIMS_2(name)

/* direction   a        b             result
 * fw          input    filter        output
 * bw_data     filter   grad_output   grad_input
 * bw_filter   input    grad_output   grad_filter
 *
 * The filter is (c_out, c_in / groups, ...), and (c_in, c_out / groups, ...) for conv_transpose. An `out` of
 * 0 is derived. If the workspace is null, too small or not aligned to 256 bytes, the library uses its own.
 */
#define COBIA_CONV_SIZES(DIMS)                                                                            \
  int32_t batch, int32_t c_in, int32_t c_out, DIMS(in), DIMS(out), DIMS(kernel), DIMS(stride), DIMS(pad), \
      DIMS(dilation)
#define COBIA_CONV_MEMORY \
  const void *a, const void *b, void *result, void *workspace, size_t workspace_bytes, void *stream
#define COBIA_CONV(n, direction, dtype)                                                                   \
  int32_t cobia_conv_##n##d_##direction##_##dtype##_run(COBIA_CONV_SIZES(COBIA_DIMS_##n), int32_t groups, \
                                                        COBIA_CONV_MEMORY)
#define COBIA_CONV_TRANSPOSE(n, direction, dtype)                  \
  int32_t cobia_conv_transpose_##n##d_##direction##_##dtype##_run( \
      COBIA_CONV_SIZES(COBIA_DIMS_##n), COBIA_DIMS_##n(output_pad), int32_t groups, COBIA_CONV_MEMORY)

/* `out` must be (in + 2 * pad - window) / stride + 1. In a backward call, `y` is the forward result. */
#define COBIA_POOL_SIZES(DIMS) \
  int32_t batch, int32_t channels, DIMS(in), DIMS(out), DIMS(window), DIMS(stride), DIMS(pad)
#define COBIA_POOL_MEMORY_fw const void *x, void *y, void *stream
#define COBIA_POOL_MEMORY_bw const void *y, const void *dy, const void *x, void *dx, void *stream
#define COBIA_MAX_POOL(n, direction, dtype)                                                   \
  int32_t cobia_max_pool_##n##d_##direction##_##dtype##_run(COBIA_POOL_SIZES(COBIA_DIMS_##n), \
                                                            COBIA_POOL_MEMORY_##direction)
#define COBIA_AVG_POOL(n, direction, dtype)                  \
  int32_t cobia_avg_pool_##n##d_##direction##_##dtype##_run( \
      COBIA_POOL_SIZES(COBIA_DIMS_##n), int32_t count_include_pad, COBIA_POOL_MEMORY_##direction)

#define COBIA_EACH_DTYPE(F, n, direction) \
  F(n, direction, f32);                   \
  F(n, direction, f64);                   \
  F(n, direction, f16);                   \
  F(n, direction, bf16)
#define COBIA_EACH(F, direction)     \
  COBIA_EACH_DTYPE(F, 1, direction); \
  COBIA_EACH_DTYPE(F, 2, direction); \
  COBIA_EACH_DTYPE(F, 3, direction)

COBIA_EACH(COBIA_CONV, fw);
COBIA_EACH(COBIA_CONV, bw_data);
COBIA_EACH(COBIA_CONV, bw_filter);
COBIA_EACH(COBIA_CONV_TRANSPOSE, fw);
COBIA_EACH(COBIA_CONV_TRANSPOSE, bw_data);
COBIA_EACH(COBIA_CONV_TRANSPOSE, bw_filter);
COBIA_EACH(COBIA_MAX_POOL, fw);
COBIA_EACH(COBIA_MAX_POOL, bw);
COBIA_EACH(COBIA_AVG_POOL, fw);
COBIA_EACH(COBIA_AVG_POOL, bw);

/* ---- Plans: a convolution prepared once, for callers that manage the workspace ---- */

enum { COBIA_FW, COBIA_BW_DATA, COBIA_BW_FILTER };

/* The arguments of the calls above. Each array has `rank` entries, from its start, in D, H, W order. */
typedef struct cobia_conv_problem {
  int32_t transposed, rank, direction, dtype;
  int32_t batch, c_in, c_out;
  int32_t in[3], out[3], kernel[3], stride[3], pad[3], dilation[3];
  int32_t output_pad[3]; /* Read only if transposed. */
  int32_t groups;
} cobia_conv_problem;

typedef struct cobia_conv_plan cobia_conv_plan;

/* The plan belongs to the current context, or with none to the first device. Threads may share it. */
int32_t cobia_conv_plan_create(const cobia_conv_problem* problem, cobia_conv_plan** plan);

/* The bytes with which a run on operands aligned to 16 bytes allocates nothing. */
size_t cobia_conv_plan_workspace_size(const cobia_conv_plan* plan);

/* The index of its cuDNN engine, or -1 if cuDNN has none that suits and a slow general kernel runs. */
int32_t cobia_conv_plan_engine(const cobia_conv_plan* plan);

int32_t cobia_conv_plan_run(cobia_conv_plan* plan, COBIA_CONV_MEMORY);

/* Null is allowed, and so is work that is still queued. */
void cobia_conv_plan_destroy(cobia_conv_plan* plan);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
