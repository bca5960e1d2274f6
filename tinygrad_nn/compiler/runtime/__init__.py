"""Running compiled code: programs, the command buffer and the thread pool."""
