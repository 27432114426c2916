/* Goes on from a prompt with a Llama's likeliest tokens. Both are ids: a program has no tokenizer.
 *
 *   cobia export HuggingFaceTB/SmolLM2-135M-Instruct -o llama.cobia
 *   cc generate.c $(pkg-config --cflags --libs cobia) -o generate
 *   ./generate llama.cobia 20 504 3575 282 4649 314
 */
#include <string.h>

#include "common.h"

/* The first of the entries called "prompt" with room for so many tokens, or else the last. */
static int32_t prompt_for(const cobia_program* program, int64_t tokens) {
  int32_t entry = entry_named(program, "prompt");
  for (const cobia_entry_info* next; (next = cobia_program_entry(program, entry + 1)); entry++)
    if (cobia_program_entry(program, entry)->inputs[0].shape[0] >= tokens || strcmp(next->name, "prompt"))
      break;
  return entry;
}

static int is_end(const cobia_program* program, int64_t token) {
  const char* ends = cobia_program_metadata(program, "end_tokens");
  for (char* rest; *ends; ends = rest)
    if (strtoll(ends, &rest, 10) == token) return 1;
  return 0;
}

int main(int count, char** arguments) {
  require(count > 3, "usage: generate MODEL.cobia NEW_TOKENS ID...");
  cobia_program* program;
  cobia_instance* sequence; /* It has the KV cache. */
  check(cobia_program_load(arguments[1], &program));
  check(cobia_instance_create(program, &sequence));
  const int32_t step = entry_named(program, "step");

  /* All of the prompt but its last token, in chunks. */
  for (int done = 3; done < count - 1;) {
    const int32_t prompt = prompt_for(program, count - 1 - done);
    const cobia_tensor_info chunk = cobia_program_entry(program, prompt)->inputs[0];
    int64_t *ids = allocate(chunk.bytes), length = 0;
    while (length < chunk.shape[0] && done < count - 1) ids[length++] = atoll(arguments[done++]);
    check(cobia_instance_run(sequence, prompt, (const void*[]){ids, &length}, NULL, NULL));
    check(cobia_instance_synchronize(sequence, NULL));
    free(ids);
  }

  int64_t token = atoll(arguments[count - 1]);
  for (int left = atoi(arguments[2]); left > 0; left--) {
    check(cobia_instance_run(sequence, step, (const void*[]){&token}, (void*[]){&token, /* logits */ NULL},
                             NULL));
    check(cobia_instance_synchronize(sequence, NULL));
    if (is_end(program, token)) break;
    printf("%lld\n", (long long)token);
  }

  cobia_instance_destroy(sequence);
  cobia_program_destroy(program);
  return 0;
}
