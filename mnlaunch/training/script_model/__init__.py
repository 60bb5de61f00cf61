"""Makes a script's model an ordinary one whenever the script has control, and a sharded one inside the Trainer."""
