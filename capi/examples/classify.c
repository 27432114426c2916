/* Names what is in a picture.
 *
 *   cobia export microsoft/resnet-50 --dtype bfloat16
 *   cc classify.c $(pkg-config --cflags --libs cobia) -lm -o classify
 *   djpeg photo.jpg | ./classify resnet-50.cobia
 */
#include <math.h>
#include <string.h>

#include "common.h"

typedef struct {
  int width, height;
  unsigned char* rgb;
} Picture;

/* A number in the header, where comments may come between any two. */
static int read_number(FILE* file) {
  int number = 0;
  char mark;
  while (fscanf(file, " %1[#]%*[^\n]", (char[2]){0}) == 1) continue;
  return fscanf(file, "%5d%c", &number, &mark) == 2 ? number : 0;
}

static Picture read_ppm(FILE* file) {
  Picture picture;
  require(getc(file) == 'P' && getc(file) == '6', "the picture must be a binary PPM, as djpeg writes");
  picture.width = read_number(file);
  picture.height = read_number(file);
  require(picture.width > 0 && picture.height > 0 && read_number(file) == 255, "it must have 8-bit colours");
  const size_t bytes = (size_t)3 * picture.width * picture.height;
  picture.rgb = allocate(bytes);
  require(fread(picture.rgb, 1, bytes, file) == bytes, "the picture is truncated");
  return picture;
}

/* The mean of one channel over a square, which has at least one pixel. */
static double mean_of(Picture picture, int channel, double left, double top, double side) {
  double sum = 0, count = 0;
  for (int y = (int)top; y < top + side && y < picture.height; y++)
    for (int x = (int)left; x < left + side && x < picture.width; x++, count++)
      sum += picture.rgb[3 * ((size_t)y * picture.width + x) + channel];
  return sum / count;
}

/* The centre of the picture, resized and normalised as the checkpoint says. */
static void preprocess(const cobia_program* program, Picture picture, int size, float* pixels) {
  const char *crop = cobia_program_metadata(program, "crop"),
             *scales = cobia_program_metadata(program, "pixel_scale"),
             *shifts = cobia_program_metadata(program, "pixel_shift");
  require(crop && scales && shifts, "the program does not say how to prepare a picture");
  const double side = atof(crop) * fmin(picture.width, picture.height), step = side / size;
  const double left = (picture.width - side) / 2, top = (picture.height - side) / 2;
  for (int channel = 0; channel < 3; channel++) {
    const double scale = strtod(scales, (char**)&scales), shift = strtod(shifts, (char**)&shifts);
    for (int y = 0; y < size; y++)
      for (int x = 0; x < size; x++)
        *pixels++ = (float)(mean_of(picture, channel, left + x * step, top + y * step, step) * scale + shift);
  }
}

static void print_best(const char* labels, const float* logits, int classes) {
  int best = 0;
  double sum = 0;
  for (int at = 0; at < classes; at++) best = logits[at] > logits[best] ? at : best;
  for (int at = 0; at < classes; at++) sum += exp(logits[at] - logits[best]);
  for (int line = 0; line < best; line++) labels = strchr(labels, '\n') + 1;
  printf("%.1f%% %.*s\n", 100 / sum, (int)strcspn(labels, "\n"), labels);
}

int main(int count, char** arguments) {
  require(count == 2, "usage: classify MODEL.cobia < PICTURE.ppm");
  const Picture picture = read_ppm(stdin);

  cobia_program* program;
  cobia_instance* instance;
  check(cobia_program_load(arguments[1], &program));
  check(cobia_instance_create(program, &instance));
  const char* labels = cobia_program_metadata(program, "labels");
  const int32_t entry = entry_named(program, "main");
  const cobia_entry_info* info = cobia_program_entry(program, entry);
  require(labels && info->inputs[0].shape[1] == 3, "the program is no classifier of colour pictures");

  float *pixels = allocate(info->inputs[0].bytes), *logits = allocate(info->outputs[0].bytes);
  preprocess(program, picture, (int)info->inputs[0].shape[2], pixels);
  check(cobia_instance_run(instance, entry, (const void*[]){pixels}, (void*[]){logits}, NULL));
  check(cobia_instance_synchronize(instance, NULL));
  print_best(labels, logits, (int)info->outputs[0].shape[1]);

  cobia_instance_destroy(instance);
  cobia_program_destroy(program);
  free(pixels), free(logits), free(picture.rgb);
  return 0;
}
