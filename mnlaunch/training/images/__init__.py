"""What the built-in SFT adds for rows with images."""
