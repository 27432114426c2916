/* Passes audio through the Mimi codec, a chunk at a time. It reads and writes float32 samples at 24 kHz.
 *
 *   cobia export kyutai/mimi --dtype bfloat16 --codebooks 8
 *   cc stream_mimi.c $(pkg-config --cflags --libs cobia) -o stream_mimi
 *   sox speech.wav -t f32 -r 24000 -c 1 - | ./stream_mimi mimi.cobia | sox -t f32 -r 24000 -c 1 - coded.wav
 */
#include <string.h>

#include "common.h"

int main(int count, char** arguments) {
  require(count == 2, "usage: stream_mimi MODEL.cobia < SAMPLES > SAMPLES");
  cobia_program* program;
  cobia_instance* stream; /* It remembers the audio so far. Another stream would be another instance. */
  check(cobia_program_load(arguments[1], &program));
  check(cobia_instance_create(program, &stream));
  const int32_t encode = entry_named(program, "encode"), decode = entry_named(program, "decode");
  const cobia_entry_info* info = cobia_program_entry(program, encode);
  require(info->inputs[0].shape[0] == 1, "the program must have a batch of 1");

  const size_t chunk = info->inputs[0].bytes;
  char* audio = allocate(chunk);
  void* codes = allocate(info->outputs[0].bytes);
  for (size_t bytes; (bytes = fread(audio, 1, chunk, stdin)) > 0;) {
    memset(audio + bytes, 0, chunk - bytes);
    check(cobia_instance_run(stream, encode, (const void*[]){audio}, (void*[]){codes}, NULL));
    /* A real program would send the codes somewhere, and decode them there. */
    check(cobia_instance_run(stream, decode, (const void*[]){codes}, (void*[]){audio}, NULL));
    check(cobia_instance_synchronize(stream, NULL));
    require(fwrite(audio, 1, bytes, stdout) == bytes && !fflush(stdout), "cannot write the audio");
  }

  cobia_instance_destroy(stream);
  cobia_program_destroy(program);
  free(audio), free(codes);
  return 0;
}
