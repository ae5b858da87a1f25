"""Self-contained HTML reports, with every figure and table also saved for a paper."""
