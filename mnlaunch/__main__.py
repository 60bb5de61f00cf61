"""`python -m mnlaunch`."""

from mnlaunch.cli.app import main

main()
