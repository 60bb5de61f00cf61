"""`mnlaunch stop`, `save` and `logs`: how they find a job wherever it runs, and how a run hears them."""
