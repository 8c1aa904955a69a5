"""What every computation leans on: checked arguments, memory, threads, compilation and progress."""
