"""Running a model in a child process: sessions, timing, profiles and memory."""
