"""Loading a model, and the changes that prepare it for a layout: TP, kernels, quantization and tiled MLPs."""
