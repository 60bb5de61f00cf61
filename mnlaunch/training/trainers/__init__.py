"""The trainers: one mixin for any transformers Trainer, and a subclass of TRL's trainer for each method."""
