"""Every patch, private name and version difference of the training libraries.

There is a package for each library. The modules beside them concern several at once.
Each patch is declared as a `Target`, which `startup.check` examines before a run.
This module and `targets` import no
library, so any layer may use them. tests/compat/test_stock_behaviour.py says when a patch can go.
"""
