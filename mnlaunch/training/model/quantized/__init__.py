"""A frozen base that stays quantized in memory under TP, and is dequantized one matrix at a time."""
