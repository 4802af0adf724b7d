"""The daemon, and the code that starts, watches and commands daemons."""
