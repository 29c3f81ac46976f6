// Products in int8. A row is rotated, which spreads its outliers, then scaled to fill the range.
#pragma once

#include "product.h"

enum { ROTATION = 64 };  // Values that are rotated together. Rows are padded to a multiple.

// Writes round_up(width, ROTATION) values, each plus `offset`. Returns their scale.
float quantize_row(uint8_t *to, const real *row, i64 width, int offset);
