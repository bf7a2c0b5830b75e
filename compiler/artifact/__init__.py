"""What an artifact holds, described for the code that writes one and the code that reads one."""
