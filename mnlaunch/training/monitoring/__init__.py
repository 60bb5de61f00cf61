"""What watches a run from inside a rank: the guard, speed, metrics, expert load and layer debugging."""
