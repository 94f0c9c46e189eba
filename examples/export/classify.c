/* Classifies the images of a .npy file of float32, with the digits model as a C library.
 *
 *   kiln export examples/digits/digits.onnx -o build/digits --name digits
 *   cc -Ibuild/digits examples/export/classify.c build/digits/digits.o -pthread -lm -o classify
 *   ./classify examples/digits/images.npy
 */
#include <stdio.h>

#include "digits.h"

enum { SIDE = 8, CLASSES = 10, MOST = 256, NPY_HEADER_BYTES = 128 };

int main(int argc, char **argv) {
  static float images[MOST][SIDE * SIDE], scores[MOST][CLASSES];
  FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
  if (!file || fseek(file, NPY_HEADER_BYTES, SEEK_SET)) {
    fprintf(stderr, "usage: classify IMAGES.npy\n");
    return 2;
  }
  int64_t count = (int64_t)fread(images, sizeof images[0], MOST, file);
  fclose(file);

  digits_tensor input = {images, sizeof images, 4, {count, 1, SIDE, SIDE}};
  digits_tensor output = {scores, sizeof scores, 0, {0}};
  digits_model *model;
  digits_status status = digits_create(&model, 0);
  if (!status) status = digits_run(model, &input, &output);
  digits_destroy(model);
  if (status) {
    fprintf(stderr, "error: %s\n", digits_status_text(status));
    return 1;
  }

  for (int image = 0; image < count; image++) {
    int best = 0;
    for (int digit = 1; digit < CLASSES; digit++)
      if (scores[image][digit] > scores[image][best]) best = digit;
    printf("%d\n", best);
  }
  return 0;
}
