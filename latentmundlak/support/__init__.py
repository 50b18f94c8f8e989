"""What every package needs: checks of arguments, and the limits of memory and threads."""
