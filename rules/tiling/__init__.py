"""Matrix products over tiles, and weights quantized with one scale a tile."""
