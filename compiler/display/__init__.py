"""Shows results to people, in the terminal and as an HTML report."""
