"""Reads accelerate, DeepSpeed, sbatch and job files, whoever wrote them, and says what is wrong. Runs nothing.

`report.check_files` is the entry point. It works in three steps:

1. `inputs` reads each file as a `SourceFile`, and follows its references. `interpreter` evaluates a shell script
   statically, down to the commands that start training.
2. Each such command and its configs make a `LaunchSetup`, which derives the sizes, the ZeRO stage and so on.
3. The `*_rules` modules turn those into findings. `importing` turns the same `LaunchSetup` into a job file.
"""
