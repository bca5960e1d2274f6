"""From a trace to a schedule of kernel launches."""
